// What the double requires of the memory that the delta kernels are given.
#pragma once

#include <algorithm>

#include "kernels/delta_kernels.hpp"
#include "support/gpu_double/state.hpp"

namespace weightcast::test::gpu_double {

inline bool is_sound(const kernels::TileGrid& grid) {
  return require(on_gpu(grid.rows, grid.size * sizeof(kernels::TileGrid::Row)),
                 "a table of tiles is not in GPU memory");
}

/// The bytes of the bucket, in whole words.
inline std::size_t bytes_of(const kernels::TileGrid& grid) {
  const std::int64_t end = end_of(grid.rows[grid.size - 1].run.copy);
  return (end + kRunAlignment - 1) / kRunAlignment * kRunAlignment;
}

/// Atomic operations need the GPU's own memory.
inline bool is_sound(const kernels::TileGrid& grid, const kernels::CodeScratch& scratch) {
  const auto bytes = [&] {
    return kernels::CodeScratch::bytes_for(end_of(grid.rows[grid.size - 1].run.copy), grid.blocks);
  };
  return is_sound(grid) && require(on_gpu(scratch.lengths, bytes()),
                                   "the scratch for codes is too small, or not in GPU memory");
}

inline bool is_sound(const kernels::EncodeLaunch& launch) {
  const auto addresses =
      std::bit_cast<std::uintptr_t>(launch.present) | std::bit_cast<std::uintptr_t>(launch.base);
  return is_sound(launch.grid, launch.scratch) &&
         require(addresses % kRunAlignment == 0, "a bucket or its base is misaligned") &&
         require(on_gpu(launch.present, bytes_of(launch.grid)),
                 "a bucket to compare is too small, or not in GPU memory") &&
         require(find_region(launch.base, bytes_of(launch.grid)) != nullptr,
                 "a base is too small, or out of the GPU's reach");
}

inline bool is_sound(const kernels::JoinLaunch& launch) {
  const auto addresses =
      std::bit_cast<std::uintptr_t>(launch.patch) | std::bit_cast<std::uintptr_t>(launch.length);
  return is_sound(launch.grid, launch.scratch) &&
         require(addresses % sizeof(*launch.length) == 0, "a patch is misaligned") &&
         require(find_region(launch.patch, launch.room) &&
                     find_region(launch.length, sizeof(*launch.length)),
                 "the room for a patch is too small, or out of the GPU's reach");
}

inline bool is_sound(const kernels::ApplyLaunch& launch) {
  const auto is_on_gpu = [](const kernels::TileGrid::Row& row) {
    return on_gpu(address_in(row.run.copy, 0), 1);
  };
  const std::size_t bytes = kernels::patch_words(launch.patch.bytes) * sizeof(kernels::PatchWord);
  return is_sound(launch.grid) &&
         require(on_gpu(launch.patch.words, bytes), "a patch is unpadded, or not in GPU memory") &&
         require(std::ranges::all_of(std::span(launch.grid.rows, launch.grid.size), is_on_gpu),
                 "a patched tensor is on the host, or has been freed");
}

}  // namespace weightcast::test::gpu_double
