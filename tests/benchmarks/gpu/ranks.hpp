// Keeps the benchmark's two ranks in step, also when a row throws on only one of them.
#pragma once

#include <optional>
#include <string>

#include "benchmarks/measuring.hpp"

namespace weightcast::benchmark {

inline constexpr int kRanks = 2;

/// Rank 0 is the trainer. It also runs the rows of one rank, and prints.
[[nodiscard]] int own_rank();

/// Both ranks call this. If `work` throws on either, both get the reasons.
[[nodiscard]] std::optional<std::string> attempt(const Work& work);

/// Inside `attempt`, waits for the other rank and gives the larger of their values. It throws if
/// the other's work has thrown. Any other collective call must come straight after one of these.
double meet(double value = 0);

}  // namespace weightcast::benchmark
