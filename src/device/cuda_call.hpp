// Error checks, guards and RAII wrappers for CUDA calls.
#pragma once

#include <c10/core/Stream.h>
#include <cuda_runtime_api.h>

#include <memory>
#include <string_view>

#include "device/device.hpp"

namespace weightcast::device {

/// Throws a Failure, in CUDA's own words, unless `code` is `cudaSuccess`.
void check_cuda(cudaError_t code, std::string_view doing);

/// Held around CUDA and NCCL calls. It selects a GPU on this thread, and relaxes the thread's
/// capture mode, so that its calls do not invalidate a graph that another thread is capturing.
class OnGpu {
 public:
  explicit OnGpu(int gpu);
  ~OnGpu();

  OnGpu(const OnGpu&) = delete;
  OnGpu& operator=(const OnGpu&) = delete;

 private:
  int previous_;
  cudaStreamCaptureMode previous_mode_ = cudaStreamCaptureModeRelaxed;
};

/// The stream on which torch would put this thread's work for that GPU. Null is a valid stream.
[[nodiscard]] cudaStream_t current_stream(int gpu);

/// Gives the blocks that torch has cached, and does not use, back to the driver.
void empty_torch_cache();

/// If the GPU is full, this empties torch's cache and tries once more. Freeing either kind waits
/// for all work on the GPU, NCCL's included. Host memory is pinned, and kernels can use its
/// address.
[[nodiscard]] std::shared_ptr<std::byte> allocate(int gpu, std::size_t bytes, Memory memory);

/// Pins memory that the caller has allocated, until the result is destroyed.
[[nodiscard]] std::shared_ptr<void> register_host_memory(int gpu, std::span<std::byte> memory);

/// Memory that another process has exported. Closing it waits for the stream that is current now.
[[nodiscard]] std::shared_ptr<std::byte> open_ipc(int gpu, const cudaIpcMemHandle_t& handle);

/// A stream that neither waits for the default stream nor holds it up.
[[nodiscard]] std::shared_ptr<CUstream_st> make_stream(int gpu);

/// A stream of high priority from torch's pool, which likewise ignores the default stream.
[[nodiscard]] c10::Stream take_side_stream(int gpu);
/// Makes `stream` the calling thread's current stream for its GPU, and returns the previous one.
c10::Stream exchange_stream(c10::Stream stream);

/// A CUDA event, which counts as done until it is first recorded.
class CudaEvent final : public Event {
 public:
  explicit CudaEvent(int gpu, unsigned flags = cudaEventDisableTiming);

  void record(cudaStream_t stream);
  /// Makes later work on that stream wait for the event.
  void block(cudaStream_t stream);
  [[nodiscard]] bool done() override;
  [[nodiscard]] cudaEvent_t handle() const { return event_.get(); }

 private:
  int gpu_;
  std::shared_ptr<CUevent_st> event_;
};

}  // namespace weightcast::device
