// All that one rank derives from an epoch's membership.
#pragma once

#include <map>
#include <memory>

#include "plan/itinerary.hpp"
#include "update/meeting/directory.hpp"
#include "update/pipeline/deltas.hpp"
#include "update/pipeline/neighbours.hpp"
#include "world/backend.hpp"

namespace weightcast::update {

/// Making one involves no other rank.
class Crew {
 public:
  /// The directory has the team's ranks and no others.
  Crew(protocol::Team members, const Directory& directory, World::Backend& world,
       const Options& options);

  /// Plans a subset when it first comes. The result is good until the next call.
  [[nodiscard]] const plan::Itinerary& itinerary(const plan::Subset& subset);

  const protocol::Team team;
  const plan::Roster roster;
  const std::unique_ptr<transport::Connector> connector;
  /// With a board of their own, which a dropped rank that thaws cannot reach.
  Neighbours neighbours;
  Deltas deltas;

 private:
  int rank_;
  Options options_;  // with the transport that was chosen
  std::map<plan::Subset, plan::Itinerary> itineraries_;
};

}  // namespace weightcast::update
