#include "layout/gpu_launch.hpp"

#include "device/cuda_call.hpp"
#include "kernels/launch.hpp"

namespace weightcast::layouts {

bool has_gpu_kernels() { return true; }

void launch_on(int gpu, const kernels::QuantiseLaunch& kernel) {
  const device::OnGpu on(gpu);
  device::check_cuda(kernels::enqueue(kernel, device::current_stream(gpu)),
                     "launching the quantising kernel");
}

}  // namespace weightcast::layouts
