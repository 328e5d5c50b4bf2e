#include "transport/gpu_context.hpp"

#include "device/cuda_call.hpp"

namespace weightcast::transport {

std::shared_ptr<void> enter_gpu_context(std::optional<int> gpu) {
  if (!gpu) {
    return nullptr;
  }
  auto on = std::make_shared<device::OnGpu>(*gpu);
  // torch skips `cudaSetDevice` if the number is unchanged, as 0 is on a new thread. The runtime
  // then binds the context in the first call that needs one, and making an event is the cheapest.
  const device::CudaEvent binding(*gpu);
  return on;
}

}  // namespace weightcast::transport
