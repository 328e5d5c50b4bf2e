// Lists the digests that a trainer rank takes of its shards before an update, and what each checks.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "plan/rank_schedule.hpp"

namespace weightcast::plan {

/// A run of elements to digest. Each key multiplies that digest for one check, and is zero if the
/// check does not apply.
struct Probe {
  Copy copy;  ///< never quantised
  /// The narrowest dtype to which the run is cast. A tie's probes have none, and their values are
  /// not checked.
  std::optional<DType> kept = std::nullopt;
  /// The engine rank that casts the run to `kept`, if any.
  std::optional<int> narrowed_by = std::nullopt;
  bool must_be_finite = false;  ///< refuse even initial infinities, which cannot be quantised

  /// The sum of the run's `key_of` over the bucket ops that pack it on this rank.
  std::uint64_t packed_key = 0;
  /// This rank quantises some of the tensor, so the digests of its packed buckets do not cover it.
  bool is_quantised = false;

  /// The keyed sum over a replica set's probes must be the same on all of its ranks.
  ReplicaSet replicas = 0;
  std::uint64_t replica_key = 0;
  bool is_pinned = false;

  /// The keyed sum over a tie's probes, on all ranks together, must be zero.
  std::optional<Index> tie = std::nullopt;  ///< in `Roster::ties()`
  std::uint64_t tie_key = 0;

  /// In a catch-up, the digest that the run had when its version was committed.
  std::optional<std::uint64_t> committed = std::nullopt;
};

/// A rank's probes, in the order of its entries. They cover everything that the rank holds and the
/// plan sends, whichever replica sends it, and both sides of each tie that the plan writes.
[[nodiscard]] std::vector<Probe> find_probes(const Roster& roster, const Plan& plan,
                                             const RankSchedule& schedule, int rank);

}  // namespace weightcast::plan
