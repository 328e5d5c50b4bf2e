// Runs the suites of the double on a real GPU, with the real NCCL.
#include <ATen/Context.h>
#include <ATen/core/Tensor.h>
#include <ATen/ops/from_blob.h>
#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <mutex>
#include <thread>
#include <vector>

#include "device/cuda_call.hpp"
#include "support/backend.hpp"
#include "support/gpu.hpp"
#include "support/loopback.hpp"
#include "support/ranks.hpp"

namespace weightcast::test {
namespace {

using device::check_cuda;

/// What `device_bytes` has made in this test. Freeing it sooner would wait for every stream, and
/// torch's allocator would hand it out again while a stream had yet to read it.
struct Allocations {
  std::mutex mutex;
  std::vector<std::shared_ptr<std::byte>> blocks;
};

Allocations& allocations() {
  static Allocations instance;
  return instance;
}

int set_up() {
  int count = 0;
  check_cuda(cudaGetDeviceCount(&count), "counting the GPUs that these tests need");
  keep_nccl_on_loopback();
  if (size() > count) {
    let_nccl_share_a_gpu(rank());
  }
  check_cuda(cudaSetDevice(rank() % count), "selecting a GPU");
  at::globalContext().lazyInitDevice(c10::kCUDA);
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

void settle_backend() {
  EXPECT_EQ(cudaDeviceSynchronize(), cudaSuccess);
  const std::scoped_lock lock(allocations().mutex);
  allocations().blocks.clear();
}

bool has_gpu() { return true; }

void share_device(int /*number*/) {
  ADD_FAILURE() << "only the double can move ranks between GPUs";
}

at::Tensor device_bytes(std::int64_t count) {
  const auto block = device::allocate(gpu(), std::max<std::int64_t>(count, 1), device::Memory::gpu);
  const std::scoped_lock lock(allocations().mutex);
  allocations().blocks.push_back(block);
  return at::from_blob(
      block.get(), {count}, [block](void* /*data*/) {},
      at::TensorOptions(own_device()).dtype(at::kByte), own_device());
}

void copy_now(void* to, const void* from, std::size_t bytes) {
  static const auto* const stream = new auto(device::make_stream(gpu()));  // outlives the runtime
  if (bytes > 0) {
    const device::OnGpu on(gpu());
    check_cuda(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream->get()), "copying");
    check_cuda(cudaStreamSynchronize(stream->get()), "waiting for a copy");
  }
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
