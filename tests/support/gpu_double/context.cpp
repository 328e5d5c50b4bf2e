#include "support/gpu_double/context.hpp"

#include <c10/core/CachingDeviceAllocator.h>
#include <cuda_runtime_api.h>

#include <atomic>
#include <mutex>
#include <utility>

#include "support/gpu_double/state.hpp"
#include "support/gpu_double/stream.hpp"

namespace weightcast::test::gpu_double {
namespace {

constexpr std::int64_t kGpuBytes = std::int64_t{80} << 30;

struct Context {
  std::mutex lock;
  std::atomic<bool> is_capturing = false;
  std::atomic<std::int64_t> free_bytes = kGpuBytes;
  std::atomic<std::int64_t> cached_bytes = 0;
};

/// Never destroyed, because streams may outlive `main`.
Context& context() {
  static auto* const instance = new Context;
  return *instance;
}

thread_local cudaStreamCaptureMode capture_mode = cudaStreamCaptureModeGlobal;

/// Stands for torch's caching allocator. The double's tensors get their memory elsewhere.
class TorchCache final : public c10::DeviceAllocator {
 public:
  void emptyCache(c10::MempoolId_t /*pool*/) override {
    enter("emptyCache");
    check_capture_mode("emptyCache");
    drain_under_context_lock();
    context().free_bytes += context().cached_bytes.exchange(0);
  }

  bool initialized() override { return true; }
  c10::DataPtr allocate(std::size_t /*bytes*/) override { return unused<c10::DataPtr>(); }
  void copy_data(void* /*to*/, const void* /*from*/, std::size_t /*bytes*/) const override {
    unused<void>();
  }
  void recordStream(const c10::DataPtr& /*data*/, c10::Stream /*stream*/) override {
    unused<void>();
  }
  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(c10::DeviceIndex /*gpu*/) override {
    return unused<c10::CachingDeviceAllocator::DeviceStats>();
  }
  void resetAccumulatedStats(c10::DeviceIndex /*gpu*/) override { unused<void>(); }
  void resetPeakStats(c10::DeviceIndex /*gpu*/) override { unused<void>(); }

 private:
  template <typename Result>
  static Result unused() {
    fail_test("torch's allocator can only empty its cache here");
    return Result();
  }
};

}  // namespace

void pass_context_lock() { const std::scoped_lock lock(context().lock); }

void drain_under_context_lock() {
  const std::scoped_lock lock(context().lock);
  Stream::synchronize_all();
}

void launch_for_the_first_time() {
  const std::scoped_lock lock(context().lock);
  enter("first launch");
  Stream::synchronize_all();
}

void set_capturing(bool is_capturing) { context().is_capturing = is_capturing; }

void check_capture_mode(const char* function) {
  require(!context().is_capturing || capture_mode == cudaStreamCaptureModeRelaxed, function,
          " invalidated a graph that is being captured");
}

void fill_gpu(std::int64_t free_bytes, std::int64_t cached_bytes) {
  static auto* const cache = new TorchCache;
  c10::SetAllocator(c10::kCUDA, cache);
  context().free_bytes = free_bytes;
  context().cached_bytes = cached_bytes;
}

bool has_room_for(std::int64_t bytes) { return bytes <= context().free_bytes; }

void reset_context() {
  set_capturing(false);
  fill_gpu(kGpuBytes, 0);
}

}  // namespace weightcast::test::gpu_double

// NOLINTBEGIN(readability-identifier-naming, readability-inconsistent-declaration-parameter-name)

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  namespace gpu = weightcast::test::gpu_double;
  gpu::enter_on_gpu(__func__);  // on any other GPU, it would make a context
  std::swap(*mode, gpu::capture_mode);
  return cudaSuccess;
}

cudaError_t cudaMemGetInfo(std::size_t* free, std::size_t* total) {
  namespace gpu = weightcast::test::gpu_double;
  gpu::pass_context_lock();
  *free = gpu::context().free_bytes;
  *total = gpu::kGpuBytes;
  return static_cast<cudaError_t>(gpu::enter_on_gpu(__func__).value_or(cudaSuccess));
}

// NOLINTEND(readability-identifier-naming, readability-inconsistent-declaration-parameter-name)
