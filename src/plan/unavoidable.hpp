// The yardstick for a plan's traffic. It knows nothing of waves, buckets or routes.
#pragma once

#include <cstdint>
#include <vector>

#include "plan/roster.hpp"

namespace weightcast::plan {

/// `Forecast::Node::unavoidable_bytes` of each node, for a full update.
[[nodiscard]] std::vector<std::int64_t> count_unavoidable(const Roster& roster);

}  // namespace weightcast::plan
