// The contract in device.hpp, on the host, on the GPU double and on a real GPU.
#include "device/device.hpp"

#include <ATen/core/Tensor.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/equal.h>
#include <ATen/ops/zeros.h>
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <atomic>
#include <thread>

#include "device/await.hpp"
#include "kernels/digest.hpp"
#include "support/eventually.hpp"
#include "support/gpu.hpp"
#include "support/ranks.hpp"
#include "support/tensors.hpp"
#include "weightcast/error.hpp"

namespace weightcast::device {
namespace {

using namespace std::chrono_literals;
using test::to_device;
using test::to_host;
using testing::ElementsAre;

std::vector<Memory> memories() {
  return test::has_gpu() ? std::vector{Memory::host, Memory::gpu} : std::vector{Memory::host};
}

at::Tensor counting(std::int64_t from, std::int64_t count) {
  return at::arange(from, from + count, at::kInt);
}

kernels::Copy whole(const at::Tensor& tensor, std::int64_t offset = 0) {
  return kernels::make_copy(static_cast<std::byte*>(tensor.data_ptr()), tensor.strides(),
                            DType::int32, DType::int32,
                            {tensor.sizes(), 0, tensor.numel(), offset});
}

/// Runs of int32 that follow one another in a bucket. It keeps their tensors alive.
struct Bucket {
  CopyTable table;
  std::vector<at::Tensor> tensors;
  std::int64_t bytes = 0;

  void add(const at::Tensor& tensor) {
    (tensor.is_cuda() ? table.gpu : table.host).push_back(whole(tensor, bytes));
    tensors.push_back(tensor);
    bytes += tensor.numel() * 4;
  }
};

/// Puts those values at the start of the slot.
void fill(Slot& slot, const at::Tensor& values) {
  test::copy_now(slot.data(), values.data_ptr(), values.nbytes());
}

bool counts_from_zero(Slot& slot, std::int64_t count) {
  const at::Tensor contents = at::empty({count}, at::kInt);
  test::copy_now(contents.data_ptr(), slot.data(), contents.nbytes());
  return at::equal(contents, counting(0, count));
}

void finish(Slot& slot) {
  ASSERT_TRUE(test::eventually([&] { return slot.idle(); }));
}

class Slots : public testing::Test {
 protected:
  std::shared_ptr<Device> device_ = open(test::options().gpu);
};

TEST_F(Slots, PackWaitsForTheStreamThatProducesTheWeights) {
  for (const Memory memory : memories()) {
    const at::Tensor weights = to_device(at::zeros(1024, at::kInt));
    const at::Tensor values = to_device(counting(0, 1024));
    Bucket bucket;
    bucket.add(weights);
    const auto slot = device_->make_slot(bucket.bytes, memory);
    EXPECT_TRUE(slot->idle());
    test::on_new_stream([&] {
      test::enqueue(30ms, [] {});
      weights.copy_(values);
      slot->pack(bucket.table);
    });
    finish(*slot);
    EXPECT_TRUE(counts_from_zero(*slot, 1024));
  }
}

TEST_F(Slots, UnpackFallsBetweenTheStreamsEarlierAndLaterWork) {
  for (const Memory memory : memories()) {
    const at::Tensor weights = to_device(at::zeros({32, 32}, at::kInt).t());
    const at::Tensor before = to_device(counting(1, 1024).view({32, 32}).t());
    const at::Tensor after = to_device(counting(1, 1024).view({32, 32}).t());
    Bucket bucket;
    bucket.add(weights);
    const auto slot = device_->make_slot(bucket.bytes, memory);
    fill(*slot, counting(0, 1024));
    test::on_new_stream([&] {
      test::enqueue(30ms, [] {});
      before.copy_(weights);
      slot->unpack(bucket.table, await);
      after.copy_(weights);
      test::synchronize();
    });
    EXPECT_TRUE(at::equal(to_host(before), at::zeros({32, 32}, at::kInt)));
    EXPECT_TRUE(at::equal(to_host(after), counting(0, 1024).view({32, 32})));
  }
}

TEST_F(Slots, HostTensorsAreDoneWithOnReturnEvenAmongGpuTensors) {
  for (const Memory memory : memories()) {
    Bucket bucket;
    const std::vector<at::Tensor>& views = bucket.tensors;
    for (int i = 0; i < 6; ++i) {
      const at::Tensor values = counting(i * 100, 100);
      bucket.add(i % 2 == 0 ? values : to_device(values));
    }
    const auto slot = device_->make_slot(bucket.bytes, memory);

    test::enqueue(20ms, [] {});
    slot->pack(bucket.table);
    for (int i = 0; i < 6; i += 2) {
      views[i].zero_();
    }
    finish(*slot);
    EXPECT_TRUE(counts_from_zero(*slot, 600));

    fill(*slot, counting(7, 600));
    test::enqueue(20ms, [] {});
    slot->unpack(bucket.table, await);
    for (int i = 0; i < 6; i += 2) {
      EXPECT_TRUE(at::equal(views[i], counting(7 + (i * 100), 100)));
    }
    finish(*slot);
    for (int i = 1; i < 6; i += 2) {
      EXPECT_TRUE(at::equal(to_host(views[i]), counting(7 + (i * 100), 100)));
    }
  }
}

TEST_F(Slots, ATableMayGrowAndNeedNotOutliveTheCall) {
  for (const Memory memory : memories()) {
    const auto slot = device_->make_slot(3000 * 16, memory);
    const at::Tensor weights = to_device(counting(0, 3000 * 4));
    for (const int runs : {0, 1, 3000, 2}) {
      Bucket bucket;
      for (int i = 0; i < runs; ++i) {
        bucket.add(weights.narrow(0, i * 4, 4));
      }
      fill(*slot, counting(-3000 * 4, 3000 * 4));
      test::enqueue(5ms, [] {});
      slot->pack(bucket.table);
      std::ranges::fill(bucket.table.gpu, kernels::Copy{});
      finish(*slot);
      EXPECT_TRUE(counts_from_zero(*slot, runs * 4)) << runs << " runs";
    }
  }
}

TEST_F(Slots, ASlotOutlivesItsDeviceAndWorksFromAnyThread) {
  Bucket bucket;
  bucket.add(to_device(counting(0, 64)));
  auto slot = device_->make_slot(bucket.bytes, memories().back());
  device_.reset();
  std::thread([&] { slot->pack(bucket.table); }).join();
  std::thread([&] { finish(*slot); }).join();
  EXPECT_TRUE(counts_from_zero(*slot, 64));
  std::thread([&] { slot.reset(); }).join();
}

class Digesters : public testing::Test {
 protected:
  Digester::Term term(const at::Tensor& tensor) {
    kept_.push_back(tensor);
    return {whole(tensor), tensor.is_cuda() ? Memory::gpu : Memory::host};
  }

  void add(const at::Tensor& tensor) { digester_->add(std::array{term(tensor)}); }

  static std::uint64_t digest(const at::Tensor& tensor) {
    return kernels::digest(whole(to_host(tensor)));
  }

  std::vector<at::Tensor> kept_;
  std::unique_ptr<Digester> digester_ = open(test::options().gpu)->make_digester();
};

TEST_F(Digesters, DigestsComeInOrderWhereverTheTensorsAre) {
  for (int round = 0; round < 2; ++round) {
    std::vector<std::uint64_t> expected;
    for (const int count : {1, 0, 2, 3000, 7}) {
      std::vector<Digester::Term> terms;
      for (int i = 0; i < count; ++i) {
        const at::Tensor tensor = counting(round + count + i, 3 * (1 + (i % 9))).view({3, -1}).t();
        terms.push_back(term(i % 3 == 0 ? tensor : to_device(tensor)));
        expected.push_back(digest(tensor));
      }
      digester_->add(terms);
    }
    EXPECT_EQ(digester_->collect(await), expected);
    EXPECT_THAT(digester_->collect(await), testing::IsEmpty());
  }
}

TEST_F(Digesters, ADigestFallsBetweenTheStreamsEarlierAndLaterWork) {
  const at::Tensor weights = to_device(at::zeros(1024, at::kInt));
  const at::Tensor earlier = to_device(counting(0, 1024));
  const at::Tensor later = to_device(counting(1, 1024));
  test::on_new_stream([&] {
    test::enqueue(30ms, [] {});
    weights.copy_(earlier);
    add(weights);
    weights.copy_(later);
    EXPECT_THAT(digester_->collect(await), ElementsAre(digest(counting(0, 1024))));
    test::synchronize();
  });
}

TEST_F(Digesters, CollectWaitsForEveryStreamThatWasUsed) {
  for (const int delay : {40, 0}) {
    const at::Tensor weights = to_device(counting(delay, 64));
    test::on_new_stream([&] {
      test::enqueue(std::chrono::milliseconds(delay), [] {});
      add(weights);
    });
  }
  EXPECT_THAT(digester_->collect(await),
              ElementsAre(digest(counting(40, 64)), digest(counting(0, 64))));
}

TEST_F(Digesters, HostTensorsAreDoneWithOnReturnEvenAmongGpuTensors) {
  const at::Tensor weights = counting(0, 64);
  const std::array terms{term(to_device(counting(1, 64))), term(weights)};
  test::enqueue(20ms, [] {});
  digester_->add(terms);
  weights.zero_();
  EXPECT_THAT(digester_->collect(await),
              ElementsAre(digest(counting(1, 64)), digest(counting(0, 64))));
}

TEST(Events, AnEventIsDoneOnlyAfterItsStreamsWork) {
  const auto device = open(test::options().gpu);
  std::atomic<bool> worked = false;
  std::unique_ptr<Event> event;
  test::on_new_stream([&] {
    test::enqueue(30ms, [&] { worked = true; });
    event = device->record();
  });
  std::thread([&] { await(*event); }).join();
  EXPECT_TRUE(worked);
}

TEST(Open, AMissingGpuIsAUsageError) {
  EXPECT_THAT([] { (void)open(99); },
              testing::ThrowsMessage<UsageError>(testing::HasSubstr("cannot use GPU 99: ")));
}

TEST(Open, TheHostRefusesGpuMemory) {
  const auto host = open(std::nullopt);
  EXPECT_EQ(host->identity(), "");
  EXPECT_THROW((void)host->make_slot(16, Memory::gpu), UsageError);
  EXPECT_THROW(host->make_slot(16, Memory::host)->pack({.host = {}, .gpu = {{}}}), UsageError);
  EXPECT_THROW(host->make_digester()->add(std::array{Digester::Term{{}, Memory::gpu}}), UsageError);
}

}  // namespace
}  // namespace weightcast::device
