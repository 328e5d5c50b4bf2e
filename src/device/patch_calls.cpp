#include "device/patch_calls.hpp"

#include "device/cuda_call.hpp"
#include "kernels/launch.hpp"

namespace weightcast::device {

void enqueue_copy(int gpu, std::byte* to, std::span<const std::byte> from) {
  const OnGpu on(gpu);
  check_cuda(cudaMemcpyAsync(to, from.data(), from.size(), cudaMemcpyDefault, current_stream(gpu)),
             "copying a patch or its base");
}

void enqueue_patching(int gpu, const kernels::EncodeLaunch& encode,
                      const kernels::JoinLaunch& join) {
  const OnGpu on(gpu);
  cudaStream_t stream = current_stream(gpu);
  check_cuda(kernels::enqueue(encode, stream), "launching the kernel that finds changes");
  check_cuda(kernels::enqueue(join, stream), "launching the kernel that joins a patch");
}

void enqueue_patching(int gpu, const kernels::ApplyLaunch& apply) {
  const OnGpu on(gpu);
  check_cuda(kernels::enqueue(apply, current_stream(gpu)),
             "launching the kernel that applies a patch");
}

}  // namespace weightcast::device
