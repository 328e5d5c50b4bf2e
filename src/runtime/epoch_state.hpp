// All that one rank derives from one view of the job.
#pragma once

#include <map>
#include <memory>

#include "membership/rendezvous/backend.hpp"
#include "plan/untrained.hpp"
#include "runtime/pipeline/deltas.hpp"
#include "runtime/pipeline/local_peers.hpp"

namespace weightcast::runtime {

/// The constructor does not communicate with any other rank.
class EpochState {
 public:
  EpochState(membership::View members, World::Backend& world, Options options);

  /// Returns the schedule for a subset, and plans it on first use. The result is valid until the
  /// next call.
  [[nodiscard]] const plan::RankSchedule& schedule(const plan::Subset& subset);

  const membership::View view;
  const plan::Roster roster;
  const std::optional<plan::Omission> omission;
  const std::unique_ptr<transport::Connector> connector;
  /// Each epoch has new shared memory, so that a dropped rank which was only frozen cannot reach
  /// it.
  LocalPeers local_peers;
  Deltas deltas;
  /// On a trainer rank, the digest of the omitted tensors, while all engines are known to hold
  /// them.
  std::optional<std::uint64_t> delivered;

 private:
  int rank_;
  Options options_;  // with the transport that was chosen
  std::map<plan::Subset, plan::RankSchedule> schedules_;
};

}  // namespace weightcast::runtime
