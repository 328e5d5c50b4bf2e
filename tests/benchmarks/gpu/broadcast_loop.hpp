// The baseline: one ncclBroadcast for each tensor, in place, with no pause, vote or checksum.
#pragma once

#include "benchmarks/gpu/timing.hpp"

namespace weightcast::benchmark {

/// Both ranks call this, each with a GPU.
[[nodiscard]] Measurement time_broadcast_loop(const Bench& bench, std::int64_t bytes);

}  // namespace weightcast::benchmark
