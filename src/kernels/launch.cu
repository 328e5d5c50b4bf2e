#include "kernels/launch.hpp"

namespace weightcast::kernels {
namespace {

template <typename Launch>
__global__ void __launch_bounds__(kThreadsPerBlock) run(const Launch launch) {
  run_thread(launch, blockIdx.x, threadIdx.x);
}

template <typename Launch>
cudaError_t start(const void* kernel, Launch launch, cudaStream_t stream) {
  void* argument = &launch;
  return cudaLaunchKernel(kernel, launch.grid.blocks(), kThreadsPerBlock, &argument, 0, stream);
}

}  // namespace

const void* copy_kernel() { return reinterpret_cast<const void*>(&run<CopyLaunch>); }
const void* digest_kernel() { return reinterpret_cast<const void*>(&run<DigestLaunch>); }

cudaError_t preload() {
  cudaFuncAttributes attributes{};
  const cudaError_t code = cudaFuncGetAttributes(&attributes, copy_kernel());
  return code == cudaSuccess ? cudaFuncGetAttributes(&attributes, digest_kernel()) : code;
}

cudaError_t enqueue(CopyLaunch launch, cudaStream_t stream) {
  return start(copy_kernel(), launch, stream);
}

cudaError_t enqueue(DigestLaunch launch, cudaStream_t stream) {
  return start(digest_kernel(), launch, stream);
}

}  // namespace weightcast::kernels
