// A seeded job from start to end: its shape, its requests, and what goes wrong when.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>

#include "commit/simulation/cluster.hpp"
#include "commit/simulation/coverage.hpp"

namespace weightcast::commit::simulation {

/// Changes a cluster before it runs.
using Sabotage = std::function<void(Cluster&)>;

/// Returns the violation, if there is one, with the seed and the history that led to it.
/// With an `aim`, the faults that are planned for a phase are all of that kind.
[[nodiscard]] std::optional<std::string> run_schedule(
    std::uint64_t seed, Coverage& coverage, const Sabotage& sabotage = {},
    const std::optional<Coverage::Cell>& aim = std::nullopt);

}  // namespace weightcast::commit::simulation
