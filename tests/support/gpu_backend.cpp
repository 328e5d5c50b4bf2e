// Runs the suites of the double on a real GPU, with the real NCCL. They look straight into GPU
// memory, so here it is managed memory, which the host can reach too.
#include <ATen/core/Tensor.h>
#include <ATen/ops/from_blob.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <gtest/gtest.h>

#include <atomic>
#include <cstdlib>
#include <stdexcept>
#include <thread>

#include "base/text.hpp"
#include "device/cuda_call.hpp"
#include "support/backend.hpp"
#include "support/gpu.hpp"
#include "support/ranks.hpp"

// The program's own definition wins over the runtime's. NCCL has a private copy of that.
// NOLINTNEXTLINE(readability-identifier-naming): the names are CUDA's
extern "C" cudaError_t cudaMalloc(void** devPtr, std::size_t size) {
  return cudaMallocManaged(devPtr, size, cudaMemAttachGlobal);
}

namespace weightcast::test {
namespace {

using device::check_cuda;

/// Gives host tensors managed memory too. It makes no CUDA call, which work on a stream may not.
class Arena final : public c10::Allocator {
 public:
  Arena() {
    check_cuda(cudaMallocManaged(&start_, kBytes, cudaMemAttachGlobal), "making the arena");
  }

  c10::DataPtr allocate(std::size_t bytes) override {
    const std::size_t taken = ((bytes / kAlignment) + 1) * kAlignment;
    const std::size_t offset = used_.fetch_add(taken);
    if (offset + taken > kBytes) {
      throw std::length_error("the tests have outgrown their arena");
    }
    return {static_cast<std::byte*>(start_) + offset, c10::kCPU};
  }
  void copy_data(void* to, const void* from, std::size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }

 private:
  static constexpr std::size_t kBytes = std::size_t{256} << 20U;
  static constexpr std::size_t kAlignment = 256;

  void* start_ = nullptr;
  std::atomic<std::size_t> used_ = 0;
};

int set_up() {
  int count = 0;
  check_cuda(cudaGetDeviceCount(&count), "counting the GPUs that these tests need");
  if (size() > count) {
    // NCCL refuses two ranks on one GPU, unless it takes them for two hosts.
    setenv("NCCL_HOSTID", text("rank", rank()).c_str(), 1);
  }
  setenv("NCCL_SOCKET_IFNAME", "lo", 1);
  setenv("NCCL_IB_DISABLE", "1", 1);
  check_cuda(cudaSetDevice(rank() % count), "selecting a GPU");
  static Arena arena;
  c10::SetCPUAllocator(&arena, 1);
  return rank() % count;
}

int gpu() {
  static const int own = set_up();
  return own;
}

c10::Device own_device() { return {c10::kCUDA, static_cast<c10::DeviceIndex>(gpu())}; }

}  // namespace

void select_backend(Options& options) {
  options.transport = Transport::nccl;
  options.gpu = gpu();
}

void settle_backend() { EXPECT_EQ(cudaDeviceSynchronize(), cudaSuccess); }

bool has_gpu() { return true; }

void share_device(int /*number*/) {
  ADD_FAILURE() << "only the double can move ranks between GPUs";
}

at::Tensor on_device(const at::Tensor& host) {
  return at::from_blob(
      host.data_ptr(), host.sizes(), host.strides(), [host](void* /*data*/) {},
      host.options().device(own_device()), own_device());
}

void enqueue(std::chrono::milliseconds delay, const std::function<void()>& work) {
  using Work = std::function<void()>;
  const auto run = [](void* boxed) { (*std::unique_ptr<Work>(static_cast<Work*>(boxed)))(); };
  auto* const boxed = new Work([delay, work] {
    std::this_thread::sleep_for(delay);
    work();
  });
  const device::OnGpu on(gpu());
  check_cuda(cudaLaunchHostFunc(device::current_stream(gpu()), run, boxed), "queueing work");
}

void synchronize() {
  const device::OnGpu on(gpu());
  check_cuda(cudaStreamSynchronize(device::current_stream(gpu())), "waiting for a stream");
}

void on_new_stream(const std::function<void()>& body) {
  const c10::impl::VirtualGuardImpl cuda(c10::kCUDA);
  const c10::StreamGuard current(cuda.getStreamFromGlobalPool(own_device()));
  body();
}

}  // namespace weightcast::test
