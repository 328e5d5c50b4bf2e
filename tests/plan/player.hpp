// Simulates a plan. A bucket holds the identities of elements in place of their values.
#pragma once

#include <cstdint>
#include <vector>

#include "plan/rank_schedule.hpp"
#include "plan/scenario.hpp"

namespace weightcast::test {

struct Played {
  plan::RankSchedule schedule;
  std::int64_t most_open_bytes = 0;
};

/// Plays a scenario to its end, and fails the running test unless each wanted element arrives once,
/// within the ring and the wave. The result is by rank.
std::vector<Played> play(const Scenario& scenario, const plan::Roster& roster,
                         const plan::Plan& plan);

}  // namespace weightcast::test
