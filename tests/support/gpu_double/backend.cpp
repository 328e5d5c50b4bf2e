// Makes the double the GPU of a test program, and of its LibTorch.
#include "support/backend.hpp"

#include <ATen/core/Tensor.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_strided.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/view_native.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <torch/library.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <thread>
#include <utility>

#include "support/gpu.hpp"
#include "support/gpu_double/context.hpp"
#include "support/gpu_double/state.hpp"
#include "support/gpu_double/stream.hpp"

namespace weightcast::test {
namespace {

using gpu_double::current_gpu;
using gpu_double::Region;
using gpu_double::Stream;

thread_local cudaStream_t current_stream = nullptr;

c10::Device cuda(int gpu) { return {c10::kCUDA, static_cast<c10::DeviceIndex>(gpu)}; }

/// A stream's id is its handle.
class Guard final : public c10::impl::DeviceGuardImplInterface {
 public:
  c10::DeviceType type() const override { return c10::kCUDA; }
  c10::DeviceIndex deviceCount() const noexcept override { return 2; }

  c10::Device getDevice() const override { return cuda(current_gpu()); }
  void setDevice(c10::Device device) const override { uncheckedSetDevice(device); }
  void uncheckedSetDevice(c10::Device device) const noexcept override {
    current_gpu() = static_cast<unsigned char>(device.index());
  }
  c10::Device exchangeDevice(c10::Device device) const override {
    gpu_double::pass_context_lock();
    const c10::Device previous = getDevice();
    setDevice(device);
    return previous;
  }

  c10::Stream getStream(c10::Device device) const override {
    return c10::Stream(c10::Stream::UNSAFE, device, std::bit_cast<c10::StreamId>(current_stream));
  }
  c10::Stream getStreamFromGlobalPool(c10::Device device, bool is_high_priority) const override {
    static const std::array pool{Stream::create(), Stream::create()};
    return c10::Stream(c10::Stream::UNSAFE, device,
                       std::bit_cast<c10::StreamId>(pool.at(is_high_priority ? 1 : 0)));
  }
  c10::Stream exchangeStream(c10::Stream stream) const override {
    const c10::Stream previous = getStream(stream.device());
    current_stream = std::bit_cast<cudaStream_t>(stream.id());
    return previous;
  }
  void* getStreamNativeHandle(const c10::Stream stream) const override {
    return std::bit_cast<void*>(stream.id());
  }
};

C10_REGISTER_GUARD_IMPL(CUDA, Guard)

/// Keeps GPU memory known. As with torch's allocator, work that is already on the stream for which
/// it was allocated may still use it after it has been freed.
struct Holder {
  std::shared_ptr<Region> region;
  std::weak_ptr<Stream> allocated_for;

  ~Holder() {
    const std::shared_ptr<Stream> stream = allocated_for.lock();
    if (stream && !stream->reached(stream->mark())) {
      stream->enqueue([kept = std::move(region)] {});
    }
  }
};

/// The same bytes, known to the double as GPU memory for as long as the result lives.
c10::Storage adopt(const c10::Storage& host, const std::shared_ptr<Stream>& allocated_for) {
  auto* const start = static_cast<std::byte*>(host.mutable_data());
  std::shared_ptr<Region> region = gpu_double::find_region(start, host.nbytes());
  if (!region && host.nbytes() > 0) {
    region = gpu_double::add_region(
        {start, host.nbytes(), device::Memory::gpu, std::make_shared<c10::Storage>(host)});
  }
  c10::DataPtr data(
      start, new Holder{std::move(region), allocated_for},
      [](void* held) { delete static_cast<Holder*>(held); }, cuda(gpu_double::kGpu));
  return {c10::Storage::use_byte_size_t(), host.nbytes(), std::move(data)};
}

/// A GPU tensor that takes over the memory of `host`.
at::Tensor on_device(const at::Tensor& host,
                     const std::shared_ptr<Stream>& allocated_for = nullptr) {
  at::Tensor tensor = at::detail::make_tensor<c10::TensorImpl>(
      adopt(host.storage(), allocated_for), c10::DispatchKeySet(c10::DispatchKey::CUDA),
      host.dtype());
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(host.sizes(), host.strides());
  return tensor;
}

thread_local bool is_stream_thread = false;

void require_outside_stream() {
  gpu_double::require(!is_stream_thread, "a host function on a stream used the GPU");
}

at::Tensor poisoned_on_device(const at::Tensor& host) {
  gpu_double::check_capture_mode("torch's allocator");
  std::memset(host.data_ptr(), 0xFF, host.storage().nbytes());
  return on_device(host, Stream::find(current_stream));
}

at::Tensor allocate(at::IntArrayRef sizes, std::optional<at::ScalarType> dtype,
                    std::optional<at::Layout> /*layout*/, std::optional<at::Device> /*device*/,
                    std::optional<bool> /*pinned*/, std::optional<at::MemoryFormat> /*format*/) {
  return poisoned_on_device(at::empty(sizes, at::TensorOptions().dtype(dtype)));
}

at::Tensor allocate_strided(at::IntArrayRef sizes, at::IntArrayRef strides,
                            std::optional<at::ScalarType> dtype,
                            std::optional<at::Layout> /*layout*/,
                            std::optional<at::Device> /*device*/, std::optional<bool> /*pinned*/) {
  return poisoned_on_device(at::empty_strided(sizes, strides, at::TensorOptions().dtype(dtype)));
}

at::Tensor host_alias(const at::Tensor& it) {
  return at::from_blob(it.data_ptr(), it.sizes(), it.strides(), it.scalar_type());
}

/// Like torch's, a blocking copy to the host waits for the stream.
at::Tensor& copy(at::Tensor& to, const at::Tensor& from, bool non_blocking) {
  require_outside_stream();
  const std::shared_ptr<Stream> stream = Stream::find(current_stream);
  stream->submit([to, from] { host_alias(to).copy_(host_alias(from)); });
  if (to.is_cpu() && !non_blocking) {
    gpu_double::enter("copy_ to the host");
    stream->synchronize();
  }
  return to;
}

at::Tensor& fill(at::Tensor& tensor, const at::Scalar& value) {
  require_outside_stream();
  Stream::find(current_stream)->submit([tensor, value] { host_alias(tensor).fill_(value); });
  return tensor;
}

at::Tensor& zero(at::Tensor& tensor) { return fill(tensor, 0); }

// LibTorch's operators that allocate, view, copy and fill. None of them computes.
TORCH_LIBRARY_IMPL(aten, CUDA, library) {
  library.impl("empty.memory_format", allocate);
  library.impl("empty_strided", allocate_strided);
  library.impl("as_strided", at::native::as_strided_tensorimpl);
  library.impl("view", at::native::view);
  library.impl("copy_", copy);
  library.impl("fill_.Scalar", fill);
  library.impl("zero_", zero);
}

}  // namespace

void select_backend(Options& options) {
  options.transport = Transport::nccl;
  options.gpu = gpu_double::kGpu;
}

void settle_backend() {
  gpu_double::settle_nccl();
  Stream::synchronize_all();
  gpu_double::reset_knobs();
  gpu_double::reset_context();
}

bool has_gpu() { return true; }
void share_device(int number) { gpu_double::share_gpu(number); }

void tap_gpu_transport(const std::function<void(std::span<std::byte>)>& tap) {
  gpu_double::tap_arrivals(tap);
}

at::Tensor device_bytes(std::int64_t count) { return on_device(at::empty({count}, at::kByte)); }

void copy_now(void* to, const void* from, std::size_t bytes) {
  require_outside_stream();
  std::copy_n(static_cast<const std::byte*>(from), bytes, static_cast<std::byte*>(to));
}

void enqueue(std::chrono::milliseconds delay, const std::function<void()>& work) {
  Stream::find(current_stream)->submit([delay, work] {
    is_stream_thread = true;
    std::this_thread::sleep_for(delay);
    work();
  });
}

void synchronize() { Stream::find(current_stream)->synchronize(); }

// Like torch's, the stream is never destroyed.
void on_new_stream(const std::function<void()>& body) {
  const std::shared_ptr<void> restore(std::exchange(current_stream, Stream::create()),
                                      [](cudaStream_t previous) { current_stream = previous; });
  body();
}

}  // namespace weightcast::test
