// Each even rank is a trainer, and shares a GPU or a host with the engine rank after it.
#include <gtest/gtest.h>
#include <sys/stat.h>

#include <thread>

#include "base/text.hpp"
#include "base/throws.hpp"
#include "support/eventually.hpp"
#include "support/footprint.hpp"
#include "support/gpu.hpp"
#include "update/peer.hpp"

namespace weightcast::test {
namespace {

using namespace std::chrono_literals;

constexpr std::int64_t kBucket = 64 << 10;

class Colocation : public testing::Test {
 protected:
  Colocation() {
    peer.options.share_rings = true;
    peer.options.bucket_bytes = kBucket;
    peer.tap->host = text("host", rank() / 2);
    share_device(rank() / 2);
  }

  static bool is_trainer() { return rank() % 2 == 0; }

  /// Trainers split its rows, and each engine wants it all.
  void add(const std::string& name, std::int64_t bytes, bool on_gpu = false) {
    const int trainers = size() / 2;
    const TensorSpec tensor{name, DType::float32, {trainers, bytes / 4 / trainers}};
    if (is_trainer()) {
      peer.offer(local(tensor, Box{{rank() / 2, 0}, {1, tensor.shape[1]}}), {}, on_gpu);
    } else {
      peer.want(local(tensor), {}, on_gpu);
    }
  }

  Peer peer;
};

TEST_F(Colocation, AnEngineIsFedThroughTheTrainerBesideIt) {
  for (const Schedule schedule : {Schedule::relay, Schedule::broadcast}) {
    peer.options.schedule = schedule;
    add(text("on the device ", static_cast<int>(schedule)), 20 * kBucket, true);
    add(text("on the host ", static_cast<int>(schedule)), 3 * kBucket);
    peer.connect();
    for (const Version version : {1, 2, 1}) {
      peer.update(version);
      EXPECT_TRUE(peer.holds(version));
    }
    peer.check();
    if (schedule == Schedule::relay && size() == 2) {
      EXPECT_EQ(peer.tap->transfers, 0);
    }
  }
}

TEST_F(Colocation, TwoHundredCyclesLeaveMemoryFlat) {
  add("w", 3 * kBucket);
  const at::Tensor cache = poisoned({1 << 20}, DType::uint8);
  if (!is_trainer()) {
    peer.rollout->memory.kv_cache = {cache};
  }
  peer.connect();
  Broadcaster& broadcaster = *peer.broadcaster;
  Footprint first;
  for (Version version = 1; version <= 200; ++version) {
    if (is_trainer()) {
      peer.update(version);
    } else {
      broadcaster.sleep(2);
      broadcaster.wake_up({"weights"});
      peer.update(version);
      broadcaster.wake_up({"kv_cache"});
      const Gate::Step step = broadcaster.gate().enter();
      EXPECT_EQ(step.version(), version);
      EXPECT_TRUE(peer.holds(version));
      cache.fill_(1);
    }
    if (version == 10) {
      first = Footprint::now();
    }
  }
  const Footprint last = Footprint::now();
  EXPECT_LT(last.resident_bytes - first.resident_bytes, 8 << 20) << "a bucket a cycle is 12 MiB";
  EXPECT_EQ(last.segments, first.segments);
  EXPECT_EQ(last.descriptors, first.descriptors);
  EXPECT_LE(last.threads, first.threads);
}

TEST_F(Colocation, AnEngineHoldsNoRingBetweenUpdatesAndATrainerNoneAfterARelease) {
  const std::int64_t before = Footprint::now().segments;
  add("w", 20 * kBucket);
  peer.connect();
  peer.update(1);
  const std::int64_t boards = 2;
  if (size() == 2 || has_gpu()) {
    EXPECT_EQ(Footprint::now().segments - before, boards + (is_trainer() ? 1 : 0));
  }
  peer.broadcaster->release();
  EXPECT_EQ(Footprint::now().segments - before, boards);
  peer.update(2);
  EXPECT_TRUE(peer.holds(2));
  peer.broadcaster.reset();
  EXPECT_TRUE(eventually([&] { return Footprint::now().segments == before; }));
}

TEST_F(Colocation, SegmentsHaveNoNameAndArePrivateToTheUser) {
  add("w", kBucket);
  peer.connect();
  int found = 0;
  for (const auto& entry : std::filesystem::directory_iterator("/proc/self/fd")) {
    std::error_code closed;
    if (read_symlink(entry, closed).string().starts_with("/memfd:weightcast")) {
      struct stat status{};
      ASSERT_EQ(stat(entry.path().c_str(), &status), 0);
      EXPECT_EQ(status.st_mode & 0777U, 0600U);
      EXPECT_EQ(status.st_nlink, 0U);
      ++found;
    }
  }
  EXPECT_GT(found, 0);
}

/// All engines are beside rank 0, the one trainer, and read the same two slots.
class Readers : public testing::Test {
 protected:
  Readers() {
    peer.options.share_rings = true;
    peer.options.bucket_bytes = kBucket;
    peer.options.ring_slots = 2;
    share_device(0);
    for (int index = 0; index < 8; ++index) {
      const LocalTensor tensor = local({text("w", index), DType::float32, {2, kBucket / 8}});
      if (rank() == 0) {
        peer.offer(tensor);
      } else {
        layouts.push_back(peer.want_reversed(tensor));
      }
    }
  }

  Peer peer;
  std::vector<std::shared_ptr<Reversed>> layouts;
};

TEST_F(Readers, ASlotIsNotRewrittenUntilTheSlowestHasReadIt) {
  if (is_last()) {
    layouts.front()->before_post_process = [] { std::this_thread::sleep_for(300ms); };
  }
  peer.connect();
  peer.update(1);
  EXPECT_TRUE(peer.holds(1));
}

TEST_F(Readers, NorWhileAKernelStillReadsIt) {
  const LocalTensor tensor = local({"late", DType::float32, {8, kBucket / 4}});
  if (rank() == 0) {
    peer.offer(tensor, {}, true);
  } else {
    peer.want(tensor, {}, true);
  }
  struct Delay final : Reversed {
    Tensors restore(const Parameter& parameter, Overwrite /*unused*/) const override {
      enqueue(is_last() ? 200ms : 0ms, [] {});
      return parameter.runtime;
    }
    void post_process(const Parameter& /*unused*/, const Tensors& /*unused*/) const override {}
  };
  if (rank() != 0) {
    peer.rollout->parameters.back().layout = std::make_shared<Delay>();
  }
  peer.connect();
  peer.update(1);
  EXPECT_TRUE(peer.holds(1));
}

TEST_F(Readers, FailedUpdatesDoNotPileUpRings) {
  if (is_last()) {
    layouts.front()->before_post_process = [] { throw std::runtime_error("no room"); };
  }
  peer.connect();
  std::vector<std::int64_t> segments;
  for (Version version = 0; version < 4; ++version) {
    EXPECT_THAT([&] { peer.update(version); }, throws<HookError>("no room"));
    peer.broadcaster->release();
    segments.push_back(Footprint::now().segments);
  }
  EXPECT_THAT(segments, testing::Each(segments.front()));
}

TEST_F(Readers, AStuckOneIsNamedAndTheNextUpdateHeals) {
  peer.options.timeout = 1s;
  if (is_last()) {
    layouts.front()->before_post_process = [] { std::this_thread::sleep_for(2s); };
  }
  peer.connect();
  EXPECT_THAT([&] { peer.update(1); },
              throws<LostRankError>(text("rank ", size() - 1, " on host made no progress")));
  if (rank() != 0) {
    EXPECT_FALSE(peer.broadcaster->gate().try_enter());
    layouts.front()->before_post_process = {};
  }
  barrier();
  peer.update(2);
  EXPECT_TRUE(peer.holds(2));
}

}  // namespace
}  // namespace weightcast::test
