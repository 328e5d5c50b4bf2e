// What the double requires of the memory that the copy kernels are given.
#pragma once

#include <algorithm>

#include "kernels/copy_kernels.hpp"
#include "support/gpu_double/state.hpp"

namespace weightcast::test::gpu_double {

inline bool bucket_is_sound(const std::byte* bucket, std::span<const kernels::TiledRun> runs) {
  const auto end_of = [](const kernels::TiledRun& run) { return run.head.offset + run.head.bytes; };
  const auto overlap = [&](const kernels::TiledRun& a, const kernels::TiledRun& b) {
    const bool twins = a.head.offset == b.head.offset && end_of(a) == end_of(b);
    return !twins && end_of(a) > b.head.offset;
  };
  return require(std::ranges::adjacent_find(runs, overlap) == runs.end(),
                 "a copy table is not in bucket order") &&
         require(find_region(bucket, end_of(runs.back())) != nullptr,
                 "a kernel's bucket is too small, or out of the GPU's reach");
}

template <kernels::Pass Kind>
bool is_sound(const kernels::CopyKernel<Kind>& kernel) {
  const std::span runs(kernel.tiles.runs, kernel.tiles.size);
  if (!require(on_gpu(runs.data(), runs.size_bytes()), "a copy table is not in GPU memory")) {
    return false;
  }
  // A scan may also be of a bucket, which may be pinned.
  const auto in_reach = [](const kernels::TiledRun& run) {
    return Kind == kernels::Pass::scan ? find_region(run.head.tensor, 1) != nullptr
                                       : on_gpu(run.head.tensor, 1);
  };
  // Atomic operations need the GPU's own memory.
  const auto is_output = [&](const auto* results) {
    return results == nullptr || on_gpu(results, (runs.back().copy + 1) * sizeof *results);
  };
  return require(std::ranges::all_of(runs, in_reach),
                 "a kernel's tensor is on the host, or has been freed") &&
         require(is_output(kernel.sums), "a kernel's sums are not in GPU memory") &&
         require(is_output(kernel.flaws), "a kernel's flaws are not in GPU memory") &&
         (Kind == kernels::Pass::scan || bucket_is_sound(kernel.bucket, runs));
}

}  // namespace weightcast::test::gpu_double
