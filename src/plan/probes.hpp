// What a trainer rank reads of its shards before an update, and what each digest then serves.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "plan/rank_schedule.hpp"

namespace weightcast::plan {

/// Each key is a factor for the digest of the run, and is zero where that serves no purpose.
struct Probe {
  Copy copy;  ///< never with a coding
  /// The narrowest dtype that it takes on its way. A tie's probes have none, and are not judged.
  std::optional<DType> kept = std::nullopt;
  std::optional<int> narrowed_by = std::nullopt;  ///< an engine's rank, if that casts it to this
  bool must_be_finite = false;  ///< even from the start, since no quantiser takes an infinity

  /// The sum of its `key_of` in the visits that pack it on this rank.
  std::uint64_t packed_key = 0;
  /// This rank quantises some of it into a bucket, so the digests of packing say nothing of it.
  bool is_quantised = false;

  /// The sum over a set's probes is the same on all of its ranks.
  ReplicaSet replicas = 0;
  std::uint64_t replica_key = 0;
  bool is_pinned = false;

  /// The sum over a tie's probes, on all ranks together, is zero.
  std::optional<Index> tie = std::nullopt;  ///< in `Roster::ties()`
  std::uint64_t tie_key = 0;
};

/// In the order of the rank's entries. They cover all that it holds of what the plan sends,
/// whichever replica sends it, and both sides of each tie that the plan writes.
[[nodiscard]] std::vector<Probe> find_probes(const Roster& roster, const Plan& plan,
                                             const RankSchedule& schedule, int rank);

}  // namespace weightcast::plan
