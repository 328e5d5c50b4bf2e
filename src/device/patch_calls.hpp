// The GPU operations that patching needs. Each call only puts work on that GPU's current stream.
#pragma once

#include <cstddef>
#include <span>

#include "kernels/patch_grid.hpp"

namespace weightcast::device {

/// Each side is in GPU memory or in pinned memory.
void enqueue_copy(int gpu, std::byte* to, std::span<const std::byte> from);

void enqueue_patching(int gpu, const kernels::EncodeLaunch& encode,
                      const kernels::JoinLaunch& join);
void enqueue_patching(int gpu, const kernels::ApplyLaunch& apply);

}  // namespace weightcast::device
