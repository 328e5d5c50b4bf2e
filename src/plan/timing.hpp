// Predicts how long a plan's rounds take.
//
// Each NIC, and each GPU's NVLink, is one channel in each direction, which serves rounds in order
// at its full rate. A hop starts `round_cost` after both its ends have finished their earlier
// rounds. Under PXN a bucket crosses NVLink to the NIC on the receiver's rail. The model leaves out
// packing, layouts, control messages, congestion, and a later round taking bandwidth from an
// earlier one on a shared NIC.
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
