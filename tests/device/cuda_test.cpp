// What only a GPU does, on the double.
#include <cuda_runtime_api.h>
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <future>

#include "base/failure.hpp"
#include "device/device.hpp"
#include "support/gpu.hpp"
#include "support/gpu_double/state.hpp"
#include "weightcast/error.hpp"

namespace weightcast::device {
namespace {

namespace gpu = test::gpu_double;
using testing::HasSubstr;
using testing::ThrowsMessage;

class Cuda : public testing::Test {
 protected:
  static constexpr std::int64_t kBytes = 2000 * 16;

  [[nodiscard]] CopyTable runs(std::int64_t count) const {
    CopyTable table;
    for (std::int64_t i = 0; i < count; ++i) {
      table.gpu.push_back(kernels::make_copy(tensor_->data() + (i * 16), {1}, DType::uint8,
                                             DType::uint8, {{16}, 0, 16, i * 16}));
    }
    return table;
  }

  std::shared_ptr<Device> device_ = open(gpu::kGpu);
  std::unique_ptr<Slot> tensor_ = device_->make_slot(kBytes, Memory::gpu);
  std::unique_ptr<Slot> slot_ = device_->make_slot(kBytes, Memory::gpu);
};

// A call that waited for the stream would never return, and the run would time out.
TEST_F(Cuda, ABucketIsOneLaunchThatDoesNotWaitForTheStream) {
  slot_->pack(runs(1));
  test::synchronize();
  std::promise<void> release;
  test::enqueue({}, [released = release.get_future().share()] { released.wait(); });
  slot_->pack(runs(2000));
  EXPECT_FALSE(slot_->idle());
  EXPECT_FALSE(device_->record()->done());
  EXPECT_EQ(gpu::calls("cudaLaunchKernel"), 2);
  release.set_value();
}

TEST_F(Cuda, ASteadyStateAllocatesNothing) {
  const auto allocations = [] { return gpu::calls("cudaMalloc") + gpu::calls("cudaHostAlloc"); };
  slot_->pack(runs(2000));
  test::synchronize();
  const std::size_t before = allocations();
  slot_->unpack(runs(2000), {});
  EXPECT_EQ(allocations(), before);
}

TEST_F(Cuda, TheCallersGpuIsPutBack) {
  slot_->pack(runs(1));
  EXPECT_EQ(gpu::current_gpu(), gpu::kOtherGpu);
}

TEST_F(Cuda, TheIdentityFollowsTheGpu) {
  EXPECT_EQ(open(gpu::kGpu)->identity(), device_->identity());
  gpu::share_gpu();
  EXPECT_NE(open(gpu::kGpu)->identity(), device_->identity());
}

TEST_F(Cuda, ErrorsSayWhatFailed) {
  gpu::fail_next("cudaMalloc", cudaErrorMemoryAllocation);
  EXPECT_THAT([&] { (void)device_->make_slot(48, Memory::gpu); },
              ThrowsMessage<Failure>(HasSubstr("allocating 48 bytes on GPU 0: out of memory")));
  gpu::fail_next("cudaLaunchKernel", cudaErrorLaunchFailure);
  EXPECT_THAT([&] { slot_->pack(runs(1)); }, ThrowsMessage<Failure>(HasSubstr("launching")));
  gpu::fail_next("cudaEventQuery", cudaErrorIllegalAddress);
  EXPECT_THROW((void)slot_->idle(), Failure);
  gpu::fail_next("cudaGetDeviceCount", cudaErrorInsufficientDriver);
  EXPECT_THROW((void)open(gpu::kGpu), UsageError);
}

}  // namespace
}  // namespace weightcast::device
