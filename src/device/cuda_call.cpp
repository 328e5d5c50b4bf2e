#include "device/cuda_call.hpp"

#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include "base/failure.hpp"
#include "base/log.hpp"
#include "base/text.hpp"

namespace weightcast::device {
namespace {

c10::Device torch_device(int gpu) { return {c10::kCUDA, static_cast<c10::DeviceIndex>(gpu)}; }

auto ask_torch(int gpu, auto question) {
  try {
    return question(c10::impl::VirtualGuardImpl(c10::kCUDA));
  } catch (const c10::Error& error) {
    throw Failure(text("LibTorch cannot use GPU ", gpu, ": ", error.what_without_backtrace()));
  }
}

template <typename T>
std::shared_ptr<T> own(int gpu, T* handle, auto release) {
  return {handle, [gpu, release](T* owned) {
            try {
              const OnGpu on(gpu);
              check_cuda(release(owned), "releasing its resources");
            } catch (const Failure& failure) {
              // The GPU has failed, which was reported, or the process is exiting.
              log::debug(failure.what());
            }
          }};
}

}  // namespace

void check_cuda(cudaError_t code, std::string_view doing) {
  if (code != cudaSuccess) {
    cudaGetLastError();  // Clear the error, or torch would blame its next kernel.
    const std::string message = text("CUDA failed while ", doing, ": ", cudaGetErrorString(code));
    if (code == cudaErrorMemoryAllocation) {
      throw AllocationFailure(message);
    }
    throw Failure(message);
  }
}

// The device is set through torch, because a new thread starts on GPU 0. Since CUDA 12, going back
// there with `cudaSetDevice` would create a context, costing every rank hundreds of megabytes.
OnGpu::OnGpu(int gpu)
    : previous_(ask_torch(gpu, [&](const auto& torch) {
        return torch.exchangeDevice(torch_device(gpu)).index();
      })) {
  // The capture mode is set after the device, so that it creates no context on GPU 0. The call
  // fails only on a failed GPU, which the next call reports.
  cudaThreadExchangeStreamCaptureMode(&previous_mode_);
}

OnGpu::~OnGpu() {
  cudaThreadExchangeStreamCaptureMode(&previous_mode_);
  c10::impl::VirtualGuardImpl(c10::kCUDA).uncheckedSetDevice(torch_device(previous_));
}

cudaStream_t current_stream(int gpu) {
  return static_cast<cudaStream_t>(ask_torch(
      gpu, [&](const auto& torch) { return torch.getStream(torch_device(gpu)).native_handle(); }));
}

void empty_torch_cache() {
  try {
    c10::getDeviceAllocator(c10::kCUDA)->emptyCache();
  } catch (const c10::Error& error) {
    // A program's own allocator need not have a cache. The allocation then reports the full GPU.
    log::debug(text("torch did not empty its cache: ", error.what_without_backtrace()));
  }
}

std::shared_ptr<std::byte> allocate(int gpu, std::size_t bytes, Memory memory) {
  const OnGpu on(gpu);
  const bool pinned = memory == Memory::host;
  void* data = nullptr;
  cudaError_t code =
      pinned ? cudaHostAlloc(&data, bytes, cudaHostAllocMapped) : cudaMalloc(&data, bytes);
  if (!pinned && code == cudaErrorMemoryAllocation) {
    cudaGetLastError();
    empty_torch_cache();
    code = cudaMalloc(&data, bytes);
  }
  check_cuda(code,
             text("allocating ", bytes, pinned ? " pinned bytes for GPU " : " bytes on GPU ", gpu));
  return own(gpu, static_cast<std::byte*>(data), pinned ? cudaFreeHost : cudaFree);
}

std::shared_ptr<void> register_host_memory(int gpu, std::span<std::byte> memory) {
  const OnGpu on(gpu);
  check_cuda(cudaHostRegister(memory.data(), memory.size(), cudaHostRegisterDefault),
             text("pinning ", memory.size(), " bytes for GPU ", gpu));
  return own(gpu, memory.data(), cudaHostUnregister);
}

std::shared_ptr<std::byte> open_ipc(int gpu, const cudaIpcMemHandle_t& handle) {
  const OnGpu on(gpu);
  cudaStream_t stream = current_stream(gpu);
  void* data = nullptr;
  check_cuda(cudaIpcOpenMemHandle(&data, handle, cudaIpcMemLazyEnablePeerAccess),
             "mapping another process's GPU memory");
  return own(gpu, static_cast<std::byte*>(data), [stream](void* mapped) {
    // A failed update may have left kernels that read it. Waiting for the whole GPU instead would
    // invalidate any graph that is being captured, whatever this thread's mode.
    cudaStreamSynchronize(stream);
    return cudaIpcCloseMemHandle(mapped);
  });
}

std::shared_ptr<CUstream_st> make_stream(int gpu) {
  const OnGpu on(gpu);
  cudaStream_t stream = nullptr;
  check_cuda(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "making a stream");
  return own(gpu, stream, cudaStreamDestroy);
}

c10::Stream take_side_stream(int gpu) {
  const OnGpu on(gpu);
  return ask_torch(gpu, [&](const auto& torch) {
    return torch.getStreamFromGlobalPool(torch_device(gpu), /*isHighPriority=*/true);
  });
}

c10::Stream exchange_stream(c10::Stream stream) {
  return ask_torch(stream.device_index(),
                   [&](const auto& torch) { return torch.exchangeStream(stream); });
}

CudaEvent::CudaEvent(int gpu, unsigned flags) : gpu_(gpu) {
  const OnGpu on(gpu_);
  cudaEvent_t event = nullptr;
  check_cuda(cudaEventCreateWithFlags(&event, flags), "making an event");
  event_ = own(gpu_, event, cudaEventDestroy);
}

void CudaEvent::record(cudaStream_t stream) {
  const OnGpu on(gpu_);
  check_cuda(cudaEventRecord(event_.get(), stream), "recording an event");
}

void CudaEvent::block(cudaStream_t stream) {
  const OnGpu on(gpu_);
  check_cuda(cudaStreamWaitEvent(stream, event_.get(), cudaEventWaitDefault),
             "ordering two streams");
}

bool CudaEvent::done() {
  const OnGpu on(gpu_);
  const cudaError_t code = cudaEventQuery(event_.get());
  if (code == cudaErrorNotReady) {
    cudaGetLastError();
    return false;
  }
  check_cuda(code, "waiting for a stream");
  return true;
}

}  // namespace weightcast::device
