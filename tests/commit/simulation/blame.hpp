// Which ranks a schedule has harmed, and what the protocol must promise in spite of that.
#pragma once

#include <set>

#include "commit/simulation/cluster.hpp"
#include "commit/simulation/coverage.hpp"

namespace weightcast::commit::simulation {

struct Blame {
  /// Counts one fault. An attempt must succeed in spite of a `survivable` one.
  void add(const Rank& rank, bool survivable);
  /// Throws a Violation if the outcome is worse than the faults so far explain.
  void judge(const Cluster& cluster, const Request& request, const Outcome& outcome,
             Coverage& coverage) const;

  std::set<int> ranks;
  std::set<int> engine_numbers;
  int faults = 0;
  bool are_all_survivable = true;
  bool was_coordinator_cut = false;
};

}  // namespace weightcast::commit::simulation
