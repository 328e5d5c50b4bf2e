#include <array>

#include "kernels/launch.hpp"

namespace weightcast::kernels {
namespace {

/// How many blocks must fit a multiprocessor, which sets a thread's share of its 65,536 registers.
/// A kernel may state its own `kResidentBlocks`. Given no number, ptxas spills to gain occupancy.
template <typename Kernel>
constexpr unsigned kResidentBlocks = 2;

template <typename Kernel>
  requires requires { Kernel::kResidentBlocks; }
constexpr unsigned kResidentBlocks<Kernel> = Kernel::kResidentBlocks;

template <typename Kernel>
__global__ void __launch_bounds__(kThreadsPerBlock, kResidentBlocks<Kernel>)
    run(const __grid_constant__ Kernel kernel) {
  kernel.run(Block(blockIdx.x));
}

template <typename... Kernels>
auto addresses_of(std::type_identity<std::tuple<Kernels...>> /*kernels*/) {
  return std::array{reinterpret_cast<const void*>(&run<Kernels>)...};
}

}  // namespace

std::span<const void* const> kernel_addresses() {
  static const auto addresses = addresses_of(std::type_identity<AllKernels>());
  return addresses;
}

cudaError_t preload() {
  for (const void* kernel : kernel_addresses()) {
    cudaFuncAttributes attributes{};
    if (const cudaError_t code = cudaFuncGetAttributes(&attributes, kernel); code != cudaSuccess) {
      return code;
    }
  }
  return cudaSuccess;
}

}  // namespace weightcast::kernels
