// Sleeping and waking. Rank 0 is the trainer; alone, it is the engine too.
#include <ATen/ops/from_blob.h>
#include <gtest/gtest.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstdlib>
#include <future>
#include <thread>

#include "base/text.hpp"
#include "base/throws.hpp"
#include "support/gpu.hpp"
#include "update/peer.hpp"

namespace weightcast::test {
namespace {

using namespace std::chrono_literals;

// Square, so that no shape tells which way round they are, and some pages long.
const TensorSpec kW13{"w13", DType::bfloat16, {4, 64, 64}};
const TensorSpec kW2{"w2", DType::bfloat16, {4, 64, 32}};
const TensorSpec kAdapter{"adapter", DType::float32, {2, 2048}};
const TensorSpec kTower{"tower", DType::float32, {4096}};

/// How many of the pages that lie wholly inside the tensor are in memory.
std::int64_t resident_pages(const at::Tensor& tensor) {
  const auto page = static_cast<std::size_t>(sysconf(_SC_PAGESIZE));
  void* first = tensor.data_ptr();
  std::size_t bytes = tensor.nbytes();
  std::align(page, page, first, bytes);
  std::vector<unsigned char> flags(bytes / page);
  EXPECT_EQ(mincore(first, flags.size() * page, flags.data()), 0);
  return std::ranges::count_if(flags, [](unsigned char flag) { return (flag & 1U) != 0; });
}

class Sleep : public testing::Test {
 protected:
  Sleep() {
    if (rank() == 0) {
      for (const TensorSpec& tensor : {kW13, kW2, kAdapter}) {
        peer.offer(local(tensor));
      }
    }
    if (is_engine()) {
      peer.want_transposed(local(kW13));
      peer.want_transposed(local(kW2));
      peer.want(local(kAdapter));
      peer.want(local(kTower), cold_load(local(kTower), 0));
      peer.rollout->frozen = {"tower"};
      peer.rollout->memory.kv_cache = {cache};
    }
  }

  static bool is_engine() { return rank() > 0 || size() == 1; }
  Broadcaster& own() { return *peer.broadcaster; }

  void start() {
    peer.connect();
    peer.update(1);
  }

  /// One step, which must see all of `version`.
  void generate(Version version) {
    const Gate::Step step = own().gate().enter();
    EXPECT_EQ(step.version(), version);
    EXPECT_TRUE(holds(version));
  }

  testing::AssertionResult holds(Version version) const {
    return peer.holds([&](const Part& part) { return part.tensor == kTower ? 0 : version; });
  }

  Peer peer;
  at::Tensor cache = poisoned({64, 1024}, DType::bfloat16);
};

/// What the calls should lead to, written without the library's own bookkeeping.
class Sequences : public Sleep {
 protected:
  static constexpr int kCalls = 6;

  void call(int which) {
    if (which < 2) {
      own().sleep(which + 1);
      weights_awake_ = cache_awake_ = false;
      whole_ = whole_ && which == 0;
    } else if (which < 4) {
      own().wake_up({which == 2 ? "weights" : "kv_cache"});
      (which == 2 ? weights_awake_ : cache_awake_) = true;
    } else if (which == 4) {
      update();
    } else if (weights_awake_ && cache_awake_ && whole_) {
      generate(version_);
    } else {
      EXPECT_THROW(generate(version_), AsleepError);
    }
  }

  void update() {
    if (weights_awake_) {
      peer.update(++version_);
      whole_ = true;
    } else {
      EXPECT_THROW(peer.update(version_ + 1), AsleepError);
    }
  }

  /// Back to generating, by the shortest way, which must always be open.
  void recover() {
    own().wake_up();
    weights_awake_ = cache_awake_ = true;
    if (!whole_) {
      update();
    }
    generate(version_);
  }

 private:
  bool weights_awake_ = true;
  bool cache_awake_ = true;
  bool whole_ = true;
  Version version_ = 1;
};

TEST_F(Sequences, EveryOrderOfFiveCallsWorksOrGivesATypedError) {
  start();
  for (int sequence = 0; sequence < 7776 && !HasFailure(); ++sequence) {  // 6^5, prefixes and all
    SCOPED_TRACE(text("sequence ", sequence));
    for (int rest = sequence, calls = 0; calls < 5; ++calls, rest /= kCalls) {
      call(rest % kCalls);
    }
    recover();
  }
}

TEST_F(Sleep, MemoryReallyGoesAndComesBackAtTheSameAddress) {
  start();
  if (!is_engine()) {
    return;
  }
  const at::Tensor w13 = peer.rollout->parameters[0].runtime[0];
  const void* address = w13.data_ptr();
  const std::int64_t pages = resident_pages(w13);
  ASSERT_GT(pages, 0);
  own().sleep(1);
  EXPECT_EQ(resident_pages(w13) + resident_pages(cache), 0);
  own().wake_up({"kv_cache"});
  EXPECT_EQ(resident_pages(w13), 0) << "waking the cache touched a weight";
  EXPECT_GT(resident_pages(cache), 0);
  own().wake_up({"weights"});
  EXPECT_EQ(resident_pages(w13), pages);
  EXPECT_EQ(w13.data_ptr(), address);
  own().wake_up();
  generate(1);
}

TEST_F(Sleep, LevelTwoKeepsWhatNobodyWillSendAgain) {
  // They lie among weights, as in an engine's pool, so their pages are released too.
  const at::Tensor pool = poisoned({8, 4096}, DType::uint8);
  const std::vector<TensorSpec> buffers{{"rotary", DType::float32, {64, 8}},
                                        {"k_scale", DType::float32, {}},
                                        {"permutation", DType::int64, {16}}};
  if (is_engine()) {
    peer.rollout->memory.buffers = {pool};
    for (std::int64_t row = 2; const TensorSpec& buffer : buffers) {
      const at::Tensor bytes = pool[row++].narrow(0, 0, buffer.bytes());
      peer.rollout->memory.buffers.push_back(bytes.view(to_scalar_type(buffer.dtype))
                                                 .view(buffer.shape)
                                                 .copy_(cold_load(local(buffer), 7)));
    }
  }
  start();
  if (is_engine()) {
    own().sleep(2);
    EXPECT_EQ(resident_pages(pool), 0);
    own().wake_up({"weights"});
  }
  peer.update(2);
  if (is_engine()) {
    own().wake_up({"kv_cache"});
    generate(2);
    for (std::size_t i = 0; i < buffers.size(); ++i) {
      EXPECT_TRUE(same_bytes(peer.rollout->memory.buffers[i + 1], cold_load(local(buffers[i]), 7)));
    }
  }
}

TEST_F(Sleep, SharedAndReadOnlyMemoryIsLeftAlone) {
  constexpr std::int64_t kBytes = 1 << 18;
  Tensors mapped;
  for (const int sharing : {MAP_SHARED, MAP_PRIVATE}) {
    void* memory = mmap(nullptr, kBytes, PROT_READ | PROT_WRITE, sharing | MAP_ANONYMOUS, -1, 0);
    mapped.push_back(
        at::from_blob(memory, {kBytes}, [](void* it) { munmap(it, kBytes); }, at::kByte));
    mapped.back().fill_(0xFF);
  }
  mprotect(mapped.back().data_ptr(), kBytes, PROT_READ);
  if (is_engine()) {
    peer.rollout->memory.kv_cache = mapped;
  }
  start();
  if (is_engine()) {
    own().sleep(2);
    own().wake_up();
  }
  for (const at::Tensor& tensor : mapped) {
    EXPECT_TRUE(same_bytes(tensor, poisoned({kBytes}, DType::uint8)));
  }
}

TEST_F(Sleep, MemoryGoesAndTheGateOpensOnlyOnceTheHooksStreamsAreDone) {
  std::atomic<int> queued = 0;
  const auto queue_work = [&] {
    ++queued;
    enqueue(50ms, [&] { --queued; });
  };
  if (is_engine()) {
    peer.rollout->pause = peer.rollout->invalidate_caches = queue_work;
    peer.rollout->memory.unmap = [&](const std::string&) { EXPECT_EQ(queued, 0); };
    peer.rollout->memory.map = [&](const std::string&) { queue_work(); };
  }
  start();
  if (is_engine()) {
    own().sleep(1);
    own().wake_up();
    EXPECT_EQ(queued, 0);
  }
}

TEST_F(Sleep, WeightsThatAreResidentButDroppedAreNotServed) {
  start();
  if (is_engine()) {
    own().sleep(2);
    own().wake_up();
    EXPECT_THAT([&] { generate(1); }, throws<AsleepError>("dropped", "full update"));
  }
  EXPECT_THAT([&] { peer.update(2, {{"adapter"}}); }, throws<PlanError>("w13", "full update"));
  EXPECT_THAT([&] { peer.check(); }, throws<PlanError>("w13", "full update"));
  if (is_engine()) {
    EXPECT_THROW(generate(1), AsleepError);
  }
  peer.update(3);
  if (is_engine()) {
    generate(3);
  }
}

TEST_F(Sleep, AnUpdateOfASleepingEngineIsRefusedAndTheOthersKeepServing) {
  start();
  const bool sleeps = rank() == size() - 1;
  if (sleeps) {
    own().sleep(1);
  }
  EXPECT_THAT([&] { peer.update(2); }, throws<AsleepError>(text("rank ", size() - 1), "wake_up"));
  if (sleeps) {
    own().wake_up();
  }
  if (is_engine()) {
    generate(1);
  }
}

TEST_F(Sleep, BadArgumentsChangeNothing) {
  peer.options.timeout = 1s;
  peer.connect();
  barrier();
  peer.update(1);
  if (!is_engine()) {
    EXPECT_THROW(own().sleep(1), UsageError);
    return;
  }
  EXPECT_THAT([&] { own().sleep(3); }, throws<UsageError>("level 3"));
  {
    const Gate::Step step = own().gate().enter();
    EXPECT_THAT([&] { own().sleep(1); }, throws<LostRankError>("outside the gate"));
  }
  setenv("TMPDIR", "/no/such/folder", 1);
  EXPECT_THAT([&] { own().sleep(1); }, throws<UsageError>("/no/such/folder", "TMPDIR"));
  unsetenv("TMPDIR");
  generate(1);

  own().sleep(1);
  EXPECT_THAT([&] { own().wake_up({"weights", "kv-cache"}); }, throws<UsageError>("kv-cache"));
  EXPECT_EQ(resident_pages(peer.rollout->parameters[0].runtime[0]), 0);
}

TEST_F(Sleep, AnEngineWithHooksResumesOnlyWhenWhollyAwake) {
  std::string calls;
  if (is_engine()) {
    peer.rollout->pause = [&] { calls += "pause "; };
    peer.rollout->invalidate_caches = [&] { calls += "drop "; };
    peer.rollout->resume = [&](Version version) {
      calls += text("resume", version, " ");
      EXPECT_THAT([&] { own().sleep(1); }, throws<UsageError>("hook"));
    };
  }
  start();
  calls.clear();
  if (is_engine()) {
    own().sleep(2);
    own().wake_up({"weights"});
  }
  peer.update(2);
  if (is_engine()) {
    EXPECT_EQ(calls, "pause drop ");
    own().wake_up({"kv_cache"});
    EXPECT_EQ(calls, "pause drop resume2 ");
  }
}

TEST_F(Sleep, SleepWaitsForTheRunningStepWhileUpdatesAreServed) {
  start();
  if (!is_engine()) {
    barrier();
    peer.update(2);
    peer.broadcaster.reset();
    return;
  }
  std::jthread service = own().serve();
  std::future<void> asleep;
  {
    const Gate::Step step = own().gate().enter();
    asleep = std::async(std::launch::async, [&] { own().sleep(2); });
    EXPECT_EQ(asleep.wait_for(100ms), std::future_status::timeout);
    EXPECT_TRUE(holds(1));
  }
  asleep.get();
  own().wake_up({"weights"});
  barrier();
  service.join();
  own().wake_up({"kv_cache"});
  generate(2);
}

TEST(Allocators, TheEnginesAllocatorReleasesGpuMemoryAndContentsSurviveLevelOne) {
  Peer peer;
  std::string calls;
  if (rank() == 0) {
    peer.offer(local(kW13));
  } else {
    const at::Tensor memory = peer.want(local(kW13), {}, true);
    peer.rollout->memory.unmap = [&, memory](const std::string& tag) {
      calls += "-" + tag;
      if (tag == "weights" && has_gpu()) {
        modify(memory, [](const at::Tensor& it) { it.zero_(); });
      }
    };
    peer.rollout->memory.map = [&](const std::string& tag) { calls += "+" + tag; };
  }
  peer.connect();
  peer.update(1);
  if (rank() != 0) {
    peer.broadcaster->sleep(1);
    EXPECT_FALSE(peer.holds(1));
    peer.broadcaster->wake_up();
    peer.broadcaster->wake_up();
    EXPECT_TRUE(peer.holds(1));
    EXPECT_EQ(calls, "-kv_cache-weights+weights+kv_cache");
    peer.rollout->memory = {};
  }

  peer.connect();
  if (rank() != 0 && has_gpu()) {
    EXPECT_THAT([&] { peer.broadcaster->sleep(1); }, throws<UsageError>("engine's allocator"));
  }
}

TEST(Allocators, AnEngineThatSharesTheTrainersMemoryCannotSleep) {
  Peer peer;
  // The same memory under another storage, and from another address.
  void* second_expert = peer.offer(local(kW13))[1].data_ptr();
  peer.trainer->ignore = {"w13"};
  peer.want(local(kW13, Box{{1, 0, 0}, {1, 64, 64}}),
            at::from_blob(second_expert, {1, 64, 64}, at::kBFloat16));
  peer.connect();
  peer.update(1);
  EXPECT_THAT([&] { peer.broadcaster->sleep(2); }, throws<UsageError>("shares memory"));
  EXPECT_TRUE(peer.holds(1));
}

}  // namespace
}  // namespace weightcast::test
