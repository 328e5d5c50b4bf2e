// The rules for CUDA calls, and owners for what they make.
#pragma once

#include <cuda_runtime_api.h>

#include <memory>
#include <string_view>

#include "device/device.hpp"

namespace weightcast::device {

/// Throws a Failure, in CUDA's own words, unless `code` is `cudaSuccess`.
void check_cuda(cudaError_t code, std::string_view doing);

/// Held around CUDA and NCCL calls: selects a GPU on this thread, and puts the previous one back.
class OnGpu {
 public:
  explicit OnGpu(int gpu);
  ~OnGpu();

  OnGpu(const OnGpu&) = delete;
  OnGpu& operator=(const OnGpu&) = delete;

 private:
  int previous_;
};

/// The stream on which torch would put this thread's work for that GPU. Null is a valid stream.
[[nodiscard]] cudaStream_t current_stream(int gpu);

/// Freeing either kind waits for all work on the GPU, NCCL's included. Host memory is pinned, and
/// kernels can use its address.
[[nodiscard]] std::shared_ptr<std::byte> allocate(int gpu, std::size_t bytes, Memory memory);

/// Memory that another process has exported. Closing it waits for all work on the GPU.
[[nodiscard]] std::shared_ptr<std::byte> open_ipc(int gpu, const cudaIpcMemHandle_t& handle);

/// A stream that neither waits for the default stream nor holds it up.
[[nodiscard]] std::shared_ptr<CUstream_st> make_stream(int gpu);

/// Done until it is first recorded.
class CudaEvent final : public Event {
 public:
  explicit CudaEvent(int gpu);

  void record(cudaStream_t stream);
  [[nodiscard]] bool done() override;

 private:
  int gpu_;
  std::shared_ptr<CUevent_st> event_;
};

}  // namespace weightcast::device
