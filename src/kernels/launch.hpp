// Launches the kernels, which `kernels/block.hpp` describes. Calls act on the current CUDA device.
#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <span>
#include <tuple>
#include <type_traits>

#include "kernels/block.hpp"
#include "kernels/copy_kernels.hpp"
#include "kernels/delta_kernels.hpp"
#include "kernels/layout_kernels.hpp"

namespace weightcast::kernels {

using AllKernels = decltype(std::tuple_cat(
    std::declval<CopyKernels>(), std::declval<LayoutKernels>(), std::declval<DeltaKernels>()));

/// The addresses by which the CUDA runtime knows `AllKernels`, in their order.
[[nodiscard]] std::span<const void* const> kernel_addresses();

template <typename Kernel, std::size_t Index = 0>
[[nodiscard]] const void* address_of() {
  if constexpr (std::is_same_v<Kernel, std::tuple_element_t<Index, AllKernels>>) {
    return kernel_addresses()[Index];
  } else {
    return address_of<Kernel, Index + 1>();
  }
}

/// Loads the kernels now. CUDA would wait until the first launch, and loading may then wait for an
/// NCCL kernel that is itself waiting for a peer.
[[nodiscard]] cudaError_t preload();

template <typename Kernel>
[[nodiscard]] cudaError_t enqueue(Kernel kernel, cudaStream_t stream) {
  void* argument = &kernel;
  return cudaLaunchKernel(address_of<Kernel>(), dim3(kernel.blocks()), dim3(kThreadsPerBlock),
                          &argument, 0, stream);
}

}  // namespace weightcast::kernels
