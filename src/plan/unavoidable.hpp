// A lower bound on a plan's traffic, independent of waves, buckets and routes.
#pragma once

#include <cstdint>
#include <vector>

#include "plan/roster.hpp"

namespace weightcast::plan {

/// `Forecast::Node::unavoidable_bytes` of each node, for a full update.
[[nodiscard]] std::vector<std::int64_t> count_unavoidable(const Roster& roster);

}  // namespace weightcast::plan
