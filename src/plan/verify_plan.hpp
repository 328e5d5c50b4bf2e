// What each rank digests for a check, and what the digests say when put together.
#pragma once

#include <cstdint>
#include <string>
#include <tuple>
#include <vector>

#include "plan/rank_schedule.hpp"

namespace weightcast::plan {

/// What one rank found.
struct RankDigests {
  /// The digest of each of its `VerifyPlan::copies` as a trainer.
  std::vector<std::uint64_t> offers;
  /// For each entry of the rollout manifest, the sum of its pieces' digests, each times its
  /// `key_of`.
  std::vector<std::uint64_t> wants;
  /// Parameters whose runtime tensors are not what their layout made.
  std::vector<std::string> altered;
};

auto fields(Is<RankDigests> auto& it) { return std::tie(it.offers, it.wants, it.altered); }

/// An odd number that stands for where a piece lies in its entry, and for whether it is scales.
[[nodiscard]] std::uint64_t key_of(const Copy& copy);

class VerifyPlan {
 public:
  /// `roster` must outlive it.
  explicit VerifyPlan(const Roster& roster);

  /// The whole pieces that a rank holds on that side.
  [[nodiscard]] std::vector<Copy> copies(Side side, int rank) const;

  /// Takes each rank's statement. Throws MismatchError, with tensors and ranks, unless all agree.
  void compare(const std::vector<RankDigests>& all_digests) const;

 private:
  [[nodiscard]] Copy whole_piece(Index piece, const ShardRef& ref) const;

  const Roster& roster_;
  Plan plan_;  // only its pieces
};

}  // namespace weightcast::plan
