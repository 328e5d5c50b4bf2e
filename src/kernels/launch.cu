#include "kernels/launch.hpp"

namespace weightcast::kernels {
namespace {

__global__ void __launch_bounds__(kThreadsPerBlock) copy_kernel(const Launch launch) {
  run_thread(launch, blockIdx.x, threadIdx.x);
}

const void* kernel() { return reinterpret_cast<const void*>(&copy_kernel); }

}  // namespace

cudaError_t preload() {
  cudaFuncAttributes attributes{};
  return cudaFuncGetAttributes(&attributes, kernel());
}

cudaError_t enqueue(Launch launch, cudaStream_t stream) {
  void* argument = &launch;
  return cudaLaunchKernel(kernel(), launch.blocks(), kThreadsPerBlock, &argument, 0, stream);
}

}  // namespace weightcast::kernels
