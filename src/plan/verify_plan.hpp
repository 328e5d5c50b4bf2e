// Lists what each rank digests for `check()`, and compares the digests of all ranks.
#pragma once

#include <cstdint>
#include <string>
#include <tuple>
#include <vector>

#include "plan/rank_schedule.hpp"

namespace weightcast::plan {

/// The digests that one rank computed.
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

/// An odd key that identifies a piece's position in its entry, and whether it holds scales.
[[nodiscard]] std::uint64_t key_of(const Copy& copy);

class VerifyPlan {
 public:
  /// `roster` must outlive the plan.
  explicit VerifyPlan(const Roster& roster);

  /// The whole pieces that a rank holds on that side.
  [[nodiscard]] std::vector<Copy> copies(Side side, int rank) const;

  /// Takes every rank's digests. Throws MismatchError, with tensors and ranks, unless all agree.
  void compare(const std::vector<RankDigests>& all_digests) const;

 private:
  [[nodiscard]] Copy whole_piece(Index piece, const ShardRef& ref) const;

  const Roster& roster_;
  Plan plan_;  // only its pieces are filled in
};

}  // namespace weightcast::plan
