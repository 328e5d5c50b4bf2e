// The sections of the GPU benchmark, each in a file of its own. Both ranks call each.
#pragma once

#include "benchmarks/gpu/bench.hpp"
#include "benchmarks/gpu/table.hpp"

namespace weightcast::benchmark {

void time_buckets(const Bench& bench, Table& table);
void time_quantising(const Bench& bench, Table& table);
void time_layouts(const Bench& bench, Table& table);

/// The two ranks have one GPU between them.
void time_colocated(const Bench& bench, Table& table);

/// NCCL takes the two ranks for ones on different GPUs. `link` says what joins them.
void time_link(const Bench& bench, Table& table, std::string_view link);

}  // namespace weightcast::benchmark
