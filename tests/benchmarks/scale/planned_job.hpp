// A large job as its coordinator sees it: what each member says of itself, and how it answers.
#pragma once

#include <vector>

#include "commit/orders.hpp"
#include "membership/view.hpp"
#include "weightcast/model.hpp"

namespace weightcast::benchmark {

/// Each rank claims a GPU of its own, with eight on a node, so the plan is that for NCCL.
struct PlannedJob {
  /// Makes every rank's real manifest, and plans once.
  PlannedJob(const Model& model, const TrainerSizes& trainer, const RolloutSizes& rollout);

  [[nodiscard]] int size() const { return static_cast<int>(view.members.size()); }

  membership::View view;
  // By rank. They have the entries of real answers, with digests that agree.
  std::vector<commit::Prepared> prepared;
  std::vector<commit::Transferred> transferred;
};

}  // namespace weightcast::benchmark
