// What only a GPU does, on the double.
#include <cuda_runtime_api.h>
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <future>
#include <numeric>
#include <thread>

#include "base/failure.hpp"
#include "device/device.hpp"
#include "device/nvlink.hpp"
#include "kernels/digest.hpp"
#include "support/eventually.hpp"
#include "support/gpu.hpp"
#include "support/gpu_double/state.hpp"
#include "weightcast/error.hpp"

namespace weightcast::device {
namespace {

namespace gpu = test::gpu_double;
using testing::HasSubstr;
using testing::ThrowsMessage;

/// The current stream stands still until the result is set or destroyed.
[[nodiscard]] std::promise<void> hold_stream() {
  std::promise<void> release;
  test::enqueue({}, [released = release.get_future().share()] { released.wait(); });
  return release;
}

std::size_t allocations() { return gpu::calls("cudaMalloc") + gpu::calls("cudaHostAlloc"); }

void await(Event& event) {
  ASSERT_TRUE(test::eventually([&] { return event.done(); }));
}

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
  slot_->reserve({.copies = 2000});
  slot_->pack(runs(1));
  test::synchronize();
  std::promise<void> release = hold_stream();
  slot_->pack(runs(2000));
  EXPECT_FALSE(slot_->idle());
  EXPECT_FALSE(device_->record()->done());
  EXPECT_EQ(gpu::calls("cudaLaunchKernel"), 2);
  release.set_value();
}

TEST_F(Cuda, ASteadyStateAllocatesNothing) {
  slot_->pack(runs(2000));
  test::synchronize();
  const std::size_t before = allocations();
  slot_->unpack(runs(2000), {});
  EXPECT_EQ(allocations(), before);
}

TEST_F(Cuda, AnAllocationEmptiesTorchsCacheOnlyIfItMust) {
  gpu::fill_gpu(1000, 1 << 20);
  EXPECT_NO_THROW((void)device_->make_slot(1000, Memory::gpu));
  device_->make_room(1000);
  EXPECT_EQ(gpu::calls("emptyCache"), 0);
  EXPECT_NO_THROW((void)device_->make_slot(1001, Memory::gpu));
  EXPECT_EQ(gpu::calls("emptyCache"), 1);
}

TEST_F(Cuda, TheSideStreamOvertakesTheDefaultStream) {
  const std::promise<void> release = hold_stream();
  const std::shared_ptr<void> side = device_->use_side_stream();
  await(*device_->record());
}

TEST_F(Cuda, TheDefaultStreamWaitsForWhatWasLeftOnTheSideStream) {
  std::promise<void> release;
  if (const std::shared_ptr<void> side = device_->use_side_stream()) {
    release = hold_stream();
  }
  const std::unique_ptr<Event> later = device_->record();
  std::this_thread::sleep_for(std::chrono::milliseconds(20));
  EXPECT_FALSE(later->done());
  release.set_value();
  await(*later);
}

TEST_F(Cuda, TheCallersGpuIsPutBack) {
  slot_->pack(runs(1));
  EXPECT_EQ(gpu::current_gpu(), gpu::kOtherGpu);
}

TEST_F(Cuda, OnlyLinksToAnNvSwitchAreCounted) {
  EXPECT_EQ(device_->switch_links(), 12);
  EXPECT_EQ(count_switch_links("0000:1c:00.0"), 0);
  EXPECT_EQ(count_switch_links("0000:1d:00.0"), 0);
  EXPECT_EQ(device_->switch_links(), 12) << "each call must have shut NVML down again";
}

TEST_F(Cuda, TheIdentityFollowsTheGpu) {
  EXPECT_EQ(open(gpu::kGpu)->identity(), device_->identity());
  gpu::share_gpu();
  EXPECT_NE(open(gpu::kGpu)->identity(), device_->identity());
}

TEST_F(Cuda, ErrorsSayWhatFailed) {
  gpu::fill_gpu(1 << 20, 0);
  EXPECT_THAT(
      [&] { (void)device_->make_slot(1 << 21, Memory::gpu); },
      ThrowsMessage<Failure>(HasSubstr("allocating 2097152 bytes on GPU 0: out of memory")));
  gpu::fail_next("cudaIpcGetMemHandle", cudaErrorInvalidValue);
  gpu::fill_gpu(1 << 21, 0);
  EXPECT_THAT([&] { (void)device_->make_export(48); },
              ThrowsMessage<Failure>(HasSubstr("torch_memory_saver")));
  gpu::fail_next("cudaLaunchKernel", cudaErrorLaunchFailure);
  EXPECT_THAT([&] { slot_->pack(runs(1)); }, ThrowsMessage<Failure>(HasSubstr("launching")));
  gpu::fail_next("cudaEventQuery", cudaErrorIllegalAddress);
  EXPECT_THROW((void)slot_->idle(), Failure);
  gpu::fail_next("cudaGetDeviceCount", cudaErrorInsufficientDriver);
  EXPECT_THROW((void)open(gpu::kGpu), UsageError);
}

class CudaDigests : public Cuda {
 protected:
  CudaDigests() {
    const std::span values(reinterpret_cast<std::int32_t*>(tensor_->data()), kBytes / 4);
    std::iota(values.begin(), values.end(), 0);
  }

  /// Adds runs from `first` on, and returns what their digests should be.
  std::vector<std::uint64_t> add(std::int64_t count, std::int64_t first = 0) {
    const CopyTable table = runs(first + count);
    std::vector<Digester::Term> terms;
    std::vector<std::uint64_t> expected;
    for (const kernels::Copy& copy : std::span(table.gpu).subspan(first)) {
      terms.push_back({copy, Memory::gpu});
      expected.push_back(kernels::digest(copy));
    }
    digester_->add(terms);
    return expected;
  }

  std::unique_ptr<Digester> digester_ = device_->make_digester();
};

TEST_F(CudaDigests, AnAddIsOneLaunchThatDoesNotWaitForTheStream) {
  digester_->reserve(4001);
  std::promise<void> release = hold_stream();
  for (const int count : {1, 2000, 2000}) {
    add(count);
  }
  EXPECT_EQ(gpu::calls("cudaLaunchKernel"), 3);
  EXPECT_EQ(gpu::current_gpu(), gpu::kOtherGpu);
  release.set_value();
  EXPECT_EQ(digester_->collect(await).size(), 4001);
}

TEST_F(CudaDigests, ASteadyStateAllocatesAndFreesNothing) {
  const auto update = [&] {
    for (const int count : {300, 1, 2000, 300, 300, 2000, 7}) {
      add(count);
    }
    (void)digester_->collect(await);
    return allocations() + gpu::calls("cudaEventCreateWithFlags");
  };
  const std::size_t after_first = update();
  for (int i = 0; i < 5; ++i) {
    EXPECT_EQ(update(), after_first);
  }
  EXPECT_EQ(gpu::calls("cudaFree") + gpu::calls("cudaFreeHost") + gpu::calls("cudaEventDestroy"),
            0);
}

// The abandoned kernel has yet to run, so it would spoil the later results if it shared their
// memory.
TEST_F(CudaDigests, WorkThatACollectGaveUpOnSpoilsNothing) {
  std::promise<void> release;
  std::unique_ptr<Event> abandoned;
  digester_->reserve(10);
  test::on_new_stream([&] {
    release = hold_stream();
    add(5);
    abandoned = device_->record();
  });
  EXPECT_THROW((void)digester_->collect([](Event&) { throw Failure("too late"); }), Failure);

  const auto expected = add(5, 100);
  release.set_value();
  await(*abandoned);
  EXPECT_EQ(digester_->collect(await), expected);
}

TEST_F(CudaDigests, AnAddThatFailsCountsForNothing) {
  const auto expected = add(3, 100);
  gpu::fill_gpu(0, 0);
  EXPECT_THAT([&] { add(2000); }, ThrowsMessage<Failure>(HasSubstr("out of memory")));
  gpu::fail_next("cudaLaunchKernel", cudaErrorLaunchFailure);
  EXPECT_THAT([&] { add(5); }, ThrowsMessage<Failure>(HasSubstr("launching the digest kernel")));
  EXPECT_EQ(digester_->collect(await), expected);
}

class CudaBuckets : public CudaDigests {
 protected:
  /// Packs `count` runs for each start, as buckets of one update, and checks the bytes and digests.
  void update(const std::vector<std::int64_t>& starts, std::int64_t count) {
    std::vector<std::uint64_t> expected;
    for (const std::int64_t start : starts) {
      CopyTable table = runs(count);
      for (kernels::Copy& copy : table.gpu) {
        copy.origin += start;
        expected.push_back(kernels::digest(copy));
      }
      table.gpu_digests = digester_->add_words(count);
      table.keeper = digester_.get();
      slot_->pack(table);
      test::synchronize();
      EXPECT_TRUE(std::equal(slot_->data(), slot_->data() + (count * 16), tensor_->data() + start));
    }
    EXPECT_EQ(digester_->collect(await), expected);
  }
};

TEST_F(CudaBuckets, ASteadyStateUploadsNoTableInWhateverOrderTheBucketsCome) {
  digester_->reserve(4 * 50);
  update({0, 16, 32, 48}, 50);
  const std::size_t copies = gpu::calls("cudaMemcpyAsync");
  const std::size_t events = gpu::calls("cudaEventCreateWithFlags");
  update({48, 0, 32, 16}, 50);
  update({0, 16, 32, 48}, 50);
  EXPECT_EQ(gpu::calls("cudaMemcpyAsync") - copies, 2 * 2) << "to clear and to fetch the sums";
  EXPECT_EQ(gpu::calls("cudaEventCreateWithFlags"), events);
  EXPECT_EQ(gpu::calls("cudaLaunchKernel"), 3 * 4);
}

TEST_F(CudaBuckets, TensorsThatMoveInEveryUpdateNeedNoMoreMemory) {
  digester_->reserve(2 * 250);
  const std::size_t before = allocations();
  for (std::int64_t start = 0; start < 640; start += 32) {
    update({start, start + 16}, 250);
  }
  EXPECT_EQ(allocations(), before);
}

TEST_F(CudaBuckets, WithoutAReservationTheMemoryForTablesStopsGrowing) {
  std::size_t early = 0;
  for (std::int64_t step = 0; step < 20; ++step) {
    update({16 * step}, 400);
    early = step == 4 ? allocations() : early;
  }
  EXPECT_EQ(allocations(), early);
}

TEST_F(CudaBuckets, ATableWhoseUploadFailedIsUploadedAgain) {
  update({0}, 3);
  const Bytes table(64, std::byte{7});
  gpu::fail_next("cudaMemcpyAsync", cudaErrorInvalidValue);
  EXPECT_THROW((void)digester_->keep(table), Failure);
  const std::byte* replica = digester_->keep(table);
  test::synchronize();
  EXPECT_TRUE(std::equal(table.begin(), table.end(), replica));
}

TEST_F(CudaBuckets, AStreamWaitsForATableThatAnotherIsUploading) {
  digester_->reserve(10);
  std::promise<void> release;
  std::vector<std::uint64_t> expected;
  test::on_new_stream([&] {
    release = hold_stream();
    expected = add(1);
  });
  expected.push_back(add(1).front());
  std::this_thread::sleep_for(std::chrono::milliseconds(20));
  release.set_value();
  EXPECT_EQ(digester_->collect(await), expected);
}

}  // namespace
}  // namespace weightcast::device
