// Predicts how long a plan's rounds take. docs/command.md states the model and what it leaves out.
#pragma once

#include <vector>

#include "plan/plan.hpp"
#include "weightcast/forecast.hpp"

namespace weightcast::plan {

struct Timing {
  double seconds = 0;
  std::vector<std::vector<Forecast::Nic>> nics;  ///< of each node
};

/// Throws UsageError unless nodes with this many ranks can have that network.
void check_network(const Network& network, int ranks_per_node);

/// A full node has `ranks_per_node` GPUs, and none has more. Every rank must be in a group.
[[nodiscard]] Timing predict_timing(const Roster& roster, const Plan& plan, Transport transport,
                                    const Network& network, int ranks_per_node);

}  // namespace weightcast::plan
