// All that one rank derives from an epoch's membership.
#pragma once

#include <map>
#include <memory>

#include "plan/rank_schedule.hpp"
#include "runtime/meeting/directory.hpp"
#include "runtime/pipeline/deltas.hpp"
#include "runtime/pipeline/local_peers.hpp"
#include "world/backend.hpp"

namespace weightcast::runtime {

/// Making one involves no other rank.
class EpochState {
 public:
  /// The directory has the team's ranks and no others.
  EpochState(commit::Team members, const Directory& directory, World::Backend& world,
             const Options& options);

  /// Plans a subset when it first comes. The result is good until the next call.
  [[nodiscard]] const plan::RankSchedule& schedule(const plan::Subset& subset);

  const commit::Team team;
  const plan::Roster roster;
  const std::unique_ptr<transport::Connector> connector;
  /// With a board of their own, which a dropped rank that thaws cannot reach.
  LocalPeers local_peers;
  Deltas deltas;

 private:
  int rank_;
  Options options_;  // with the transport that was chosen
  std::map<plan::Subset, plan::RankSchedule> schedules_;
};

}  // namespace weightcast::runtime
