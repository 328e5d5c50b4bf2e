// How a rank comes to know the others. Afterwards its job has a channel, a member and a directory.
#pragma once

#include <functional>
#include <vector>

#include "runtime/job.hpp"

namespace weightcast::runtime {

/// Gives the job its roles, where their errors can still reach every rank.
struct Casting {
  std::function<void()> take_trainer = [] {};
  std::function<void(const std::vector<Replicas>& trainers)> take_rollout = [](const auto&) {};
};

/// Ranks that start together also plan a full update and connect, and all of them throw or none.
/// One that comes late hears only from rank 0, and then waits to be admitted.
void meet(Job& job, const Casting& casting, const std::function<void()>& on_wait);

}  // namespace weightcast::runtime
