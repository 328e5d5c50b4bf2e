// The end of a schedule: the faults have stopped, and a full update must repair everything.
#pragma once

#include "commit/simulation/cluster.hpp"
#include "commit/simulation/coverage.hpp"

namespace weightcast::commit::simulation {

/// Starts the engine with this number, and returns its first rank. Each number keeps its size.
int launch_engine(Cluster& cluster, int number);

/// Restarts the engines that the rules need, updates, and throws a Violation unless all then serve.
void heal(Cluster& cluster, bool has_deviated, Coverage& coverage);

}  // namespace weightcast::commit::simulation
