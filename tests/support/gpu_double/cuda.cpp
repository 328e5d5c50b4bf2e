// The CUDA runtime's functions, as far as the product uses them.
#include <cuda_runtime_api.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <map>
#include <new>

#include "base/codec.hpp"
#include "device/segment.hpp"
#include "kernels/launch.hpp"
#include "support/gpu_double/context.hpp"
#include "support/gpu_double/copy_checks.hpp"
#include "support/gpu_double/delta_checks.hpp"
#include "support/gpu_double/layout_checks.hpp"
#include "support/gpu_double/state.hpp"
#include "support/gpu_double/stream.hpp"
#include "support/grid.hpp"

namespace gpu = weightcast::test::gpu_double;
namespace kernels = weightcast::kernels;
using gpu::require;
using gpu::Stream;
using weightcast::device::Memory;

// NOLINTBEGIN(readability-identifier-naming, readability-inconsistent-declaration-parameter-name)

struct CUevent_st {
  std::weak_ptr<Stream> stream;
  std::uint64_t mark = 0;
};

namespace {

struct Handle {
  std::int64_t process = 0;
  std::uint64_t bytes = 0;
  weightcast::Bytes segment;
};
auto fields(weightcast::Is<Handle> auto& it) { return std::tie(it.process, it.bytes, it.segment); }

struct Allocations {
  std::mutex mutex;
  std::map<void*, std::shared_ptr<gpu::Region>> live;
  std::map<void*, weightcast::Bytes> handles;
};

Allocations& allocations() {
  static auto* const instance = new Allocations;
  return *instance;
}

/// Runs `body` unless the test has injected a fault.
cudaError_t call(const char* function, auto body) {
  if (const auto fault = gpu::enter_on_gpu(function)) {
    return static_cast<cudaError_t>(*fault);
  }
  gpu::pass_context_lock();
  body();
  return cudaSuccess;
}

/// The same, for a function that CUDA does not allow beside a capture.
cudaError_t unsafe_call(const char* function, auto body) {
  gpu::check_capture_mode(function);
  return call(function, body);
}

void* adopt(const std::shared_ptr<std::byte>& data, std::size_t bytes, Memory memory) {
  gpu::drain_under_context_lock();
  auto region = gpu::add_region({data.get(), bytes, memory, data});
  const std::scoped_lock lock(allocations().mutex);
  allocations().live[data.get()] = std::move(region);
  return data.get();
}

/// Only a block of whole granules has a handle to itself.
void* allocate(std::size_t bytes, Memory memory) {
  constexpr std::size_t kGranule = std::size_t{2} << 20U;
  constexpr std::align_val_t kAligned{256};
  std::shared_ptr<std::byte> data;
  if (memory == Memory::gpu && bytes > 0 && bytes % kGranule == 0) {
    auto [shared, handle] = weightcast::device::make_segment(bytes);
    data = std::move(shared);
    const std::scoped_lock lock(allocations().mutex);
    allocations().handles[data.get()] = weightcast::encode(Handle{getpid(), bytes, handle});
  } else {
    data.reset(static_cast<std::byte*>(::operator new(bytes, kAligned)),
               [](void* start) { ::operator delete(start, kAligned); });
  }
  std::memset(data.get(), 0xFF, bytes);
  return adopt(data, bytes, memory);
}

void release(void* data, Memory memory) {
  std::unique_lock lock(allocations().mutex);
  const auto entry = allocations().live.extract(data);
  allocations().handles.erase(data);
  lock.unlock();
  if (require(entry && entry.mapped()->memory == memory, "memory was freed twice, or wrongly") &&
      require(entry.mapped()->loan.use_count() == 1,
              "memory was freed while NCCL could still touch it")) {
    gpu::drain_under_context_lock();
  }
}

/// Looks when the kernel runs, not when it is launched, to catch what was freed in between.
template <typename Kernel>
bool submit_if_it_is(const void* address, const void* argument, cudaStream_t stream) {
  if (address != kernels::address_of<Kernel>()) {
    return false;
  }
  Stream::find(stream)->submit([kernel = *static_cast<const Kernel*>(argument)] {
    if (gpu::is_sound(kernel)) {
      weightcast::test::run_grid(kernel);
    }
  });
  return true;
}

template <typename... Kernels>
void submit_kernel(std::type_identity<std::tuple<Kernels...>> /*kernels*/, const void* address,
                   const void* argument, cudaStream_t stream) {
  require((submit_if_it_is<Kernels>(address, argument, stream) || ...), "a kernel is unknown");
}

}  // namespace

const char* cudaGetErrorString(cudaError_t error) {
  return error == cudaErrorMemoryAllocation ? "out of memory" : "an error of the double";
}

cudaError_t cudaGetLastError() { return cudaSuccess; }

cudaError_t cudaGetDeviceCount(int* count) {
  *count = 2;
  return static_cast<cudaError_t>(gpu::enter(__func__).value_or(cudaSuccess));
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int /*device*/) {
  return call(__func__, [&] {
    *properties = {};
    properties->pciBusID = 0x1b;
    const std::int64_t serial = gpu::gpu_serial();
    std::memcpy(&properties->uuid, &serial, sizeof serial);
  });
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* /*attributes*/, const void* /*kernel*/) {
  return call(__func__, [] {});
}

cudaError_t cudaMalloc(void** data, std::size_t bytes) {
  if (!gpu::has_room_for(static_cast<std::int64_t>(bytes))) {
    return cudaErrorMemoryAllocation;
  }
  return unsafe_call(__func__, [&] { *data = allocate(bytes, Memory::gpu); });
}

cudaError_t cudaHostAlloc(void** data, std::size_t bytes, unsigned /*flags*/) {
  return unsafe_call(__func__, [&] { *data = allocate(bytes, Memory::host); });
}

cudaError_t cudaFree(void* data) {
  return unsafe_call(__func__, [&] { release(data, Memory::gpu); });
}

cudaError_t cudaFreeHost(void* data) {
  return unsafe_call(__func__, [&] { release(data, Memory::host); });
}

cudaError_t cudaHostRegister(void* data, std::size_t bytes, unsigned /*flags*/) {
  return unsafe_call(__func__, [&] {
    adopt({static_cast<std::byte*>(data), [](std::byte* /*the caller's*/) {}}, bytes, Memory::host);
  });
}

cudaError_t cudaHostUnregister(void* data) {
  return unsafe_call(__func__, [&] { release(data, Memory::host); });
}

// A handle is its length, and then its bytes.
cudaError_t cudaIpcGetMemHandle(cudaIpcMemHandle_t* handle, void* data) {
  return call(__func__, [&] {
    const std::scoped_lock lock(allocations().mutex);
    const auto found = allocations().handles.find(data);
    if (require(found != allocations().handles.end(), "a handle would give away other memory")) {
      *handle = {{static_cast<char>(found->second.size())}};
      std::memcpy(&handle->reserved[1], found->second.data(), found->second.size());
    }
  });
}

cudaError_t cudaIpcOpenMemHandle(void** data, cudaIpcMemHandle_t handle, unsigned /*flags*/) {
  return unsafe_call(__func__, [&] {
    const auto bytes = std::as_bytes(std::span(handle.reserved)).subspan(1, handle.reserved[0]);
    const auto found = weightcast::decode<Handle>(weightcast::Bytes(bytes.begin(), bytes.end()));
    require(found.process != getpid(), "a process opened a handle of its own");
    *data = adopt(weightcast::device::map_segment(found.segment), found.bytes, Memory::gpu);
  });
}

cudaError_t cudaIpcCloseMemHandle(void* data) {
  return unsafe_call(__func__, [&] { release(data, Memory::gpu); });
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned flags) {
  require(flags == cudaStreamNonBlocking, "a stream would be tied to the default stream");
  return call(__func__, [&] { *stream = Stream::create(); });
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  return call(__func__, [&] { Stream::destroy(stream); });
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  return unsafe_call(__func__, [&] { Stream::find(stream)->synchronize(); });
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned /*flags*/) {
  return call(__func__, [&] {
    if (const auto source = event->stream.lock()) {
      Stream::find(stream)->submit([source, mark = event->mark] { source->await(mark); });
    }
  });
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned /*flags*/) {
  return call(__func__, [&] { *event = new CUevent_st; });
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  return call(__func__, [&] { delete event; });
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t handle) {
  return call(__func__, [&] {
    const auto stream = Stream::find(handle);
    stream->submit([] {});
    *event = {stream, stream->mark()};
  });
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  bool is_done = true;
  const cudaError_t code = unsafe_call(__func__, [&] {
    const auto stream = event->stream.lock();
    is_done = !stream || stream->reached(event->mark);
  });
  return is_done ? code : cudaErrorNotReady;
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, std::size_t bytes, cudaMemcpyKind /*kind*/,
                            cudaStream_t stream) {
  return call(__func__, [&] {
    if (require(gpu::find_region(to, bytes) && gpu::find_region(from, bytes),
                "cudaMemcpyAsync leaves its buffer, or would block on memory that is not pinned")) {
      Stream::find(stream)->submit([=] { std::memcpy(to, from, bytes); });
    }
  });
}

cudaError_t cudaLaunchKernel(const void* kernel, dim3 grid, dim3 /*block*/, void** arguments,
                             std::size_t /*shared_bytes*/, cudaStream_t stream) {
  require(grid.x > 0, "a kernel was launched with an empty grid");
  return call(__func__, [&] {
    submit_kernel(std::type_identity<kernels::AllKernels>(), kernel, *arguments, stream);
  });
}

// NOLINTEND(readability-identifier-naming, readability-inconsistent-declaration-parameter-name)
