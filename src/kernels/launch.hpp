// The copy and digest kernels. Calls act on the current CUDA device.
#pragma once

#include <cuda_runtime_api.h>

#include "kernels/digest_grid.hpp"
#include "kernels/grid.hpp"

namespace weightcast::kernels {

/// The kernels' addresses, as the CUDA runtime identifies them.
[[nodiscard]] const void* copy_kernel();
[[nodiscard]] const void* digest_kernel();

/// Loads the kernels now. CUDA would wait until the first launch, and loading may then wait for an
/// NCCL kernel that is itself waiting for a peer.
[[nodiscard]] cudaError_t preload();

[[nodiscard]] cudaError_t enqueue(CopyLaunch launch, cudaStream_t stream);
[[nodiscard]] cudaError_t enqueue(DigestLaunch launch, cudaStream_t stream);

}  // namespace weightcast::kernels
