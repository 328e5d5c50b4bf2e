// The copy kernel. Both calls act on the current CUDA device.
#pragma once

#include <cuda_runtime_api.h>

#include "kernels/grid.hpp"

namespace weightcast::kernels {

/// Loads the kernel now. CUDA would wait until the first launch, and loading may then wait for an
/// NCCL kernel that is itself waiting for a peer.
[[nodiscard]] cudaError_t preload();

[[nodiscard]] cudaError_t enqueue(Launch launch, cudaStream_t stream);

}  // namespace weightcast::kernels
