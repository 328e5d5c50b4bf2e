// What the double requires of the memory that the copy kernels are given.
#pragma once

#include <algorithm>

#include "kernels/copy_kernels.hpp"
#include "support/gpu_double/state.hpp"

namespace weightcast::test::gpu_double {

inline bool is_input(const kernels::CopyLaunch& /*launch*/, const std::byte* start) {
  return on_gpu(start, 1);
}

/// A digest may also be of a bucket, which may be pinned.
inline bool is_input(const kernels::DigestLaunch& /*launch*/, const std::byte* start) {
  return find_region(start, 1) != nullptr;
}

bool table_is_sound(const auto& launch) {
  const auto& grid = launch.grid;
  if (!require(on_gpu(grid.copies, grid.size * sizeof(kernels::Copy)),
               "a copy table is not in GPU memory")) {
    return false;
  }
  const std::span copies(grid.copies, grid.size);
  const auto overlap = [](const auto& a, const auto& b) {
    const bool twins = a.offset == b.offset && end_of(a) == end_of(b);
    return !twins && end_of(a) > b.offset;
  };
  const auto in_reach = [&](const auto& copy) {
    return is_input(launch, copy.origin + kernels::locate(copy, copy.first).bytes);
  };
  return require(std::ranges::adjacent_find(copies, overlap) == copies.end(),
                 "a copy table is not in bucket order") &&
         require(std::ranges::all_of(copies, in_reach),
                 "a kernel's tensor is on the host, or has been freed");
}

inline bool output_is_sound(const kernels::CopyLaunch& launch) {
  return require(find_region(launch.bucket, launch.grid.end) != nullptr,
                 "a kernel's bucket is too small, or out of the GPU's reach");
}

/// Atomic additions need the GPU's own memory.
inline bool output_is_sound(const kernels::DigestLaunch& launch) {
  return require(on_gpu(launch.sums, launch.grid.size * sizeof(std::uint64_t)),
                 "a kernel's sums are not in GPU memory") &&
         require(launch.flaws == nullptr ||
                     on_gpu(launch.flaws, launch.grid.size * sizeof(kernels::Flaws)),
                 "a kernel's flaws are not in GPU memory");
}

inline bool is_sound(const kernels::CopyLaunch& launch) {
  return table_is_sound(launch) && output_is_sound(launch);
}

inline bool is_sound(const kernels::DigestLaunch& launch) {
  return table_is_sound(launch) && output_is_sound(launch);
}

}  // namespace weightcast::test::gpu_double
