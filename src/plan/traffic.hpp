// Counts the traffic and memory that a plan costs each rank and node.
#pragma once

#include "plan/plan.hpp"
#include "weightcast/forecast.hpp"

namespace weightcast::plan {

/// A broadcast counts as sent once by its root and received once by every other rank and node. What
/// the collective forwards internally is not counted.
[[nodiscard]] Forecast count_traffic(const Roster& roster, const Plan& plan, int ring_slots);

}  // namespace weightcast::plan
