// The guards that compare the answers of several ranks. Each rank has already run its local guards.
#pragma once

#include <optional>
#include <set>
#include <string>
#include <vector>

#include "commit/vote.hpp"

namespace weightcast::commit {

/// Blames the ranks that have arrived at another plan than the coordinator's.
[[nodiscard]] std::optional<Diagnosis> find_other_plan(const Answers& answers, const View& view,
                                                       int coordinator);

/// Refuses a partial update if engines hold different versions of the tensors that it omits.
[[nodiscard]] std::optional<Diagnosis> find_mixed_bases(const Answers& answers, const View& view);

/// Blames the engines that keep, in one memory, tensors whose values differ on the trainer.
[[nodiscard]] std::optional<Diagnosis> find_broken_ties(const Answers& answers, const View& view);

struct Divergence {
  /// The sets that differ and still share the sending, and a pair of ranks that shows it.
  std::set<ReplicaSet> unpinned;
  std::pair<int, int> ranks;
  std::vector<std::string> tensors;  ///< that differ within pinned sets
};

[[nodiscard]] Divergence find_divergence(const Answers& answers);

}  // namespace weightcast::commit
