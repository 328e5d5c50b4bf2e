// Updates that overlap generation or training, and what a failed one leaves. Rank 0 is the trainer.
#include <gtest/gtest.h>

#include <atomic>
#include <thread>

#include "base/text.hpp"
#include "base/throws.hpp"
#include "support/eventually.hpp"
#include "support/gpu.hpp"
#include "update/peer.hpp"
#include "weightcast/layouts.hpp"

namespace weightcast::test {
namespace {

using namespace std::chrono_literals;
using protocol::Phase;
using Damage = std::function<void(std::span<std::byte>)>;

bool is_last() { return rank() == size() - 1; }

LocalTensor layer(int index) { return local({text("layer", index), DType::bfloat16, {8, 64}}); }

/// Four layers, each a bucket of its own: plain, cast, and two in a layout that cannot invert.
class FourLayers : public testing::Test {
 protected:
  explicit FourLayers(Mode mode) {
    peer.options.mode = mode;
    peer.options.bucket_bytes = layer(0).spec.bytes();
    peer.options.max_open_bytes = 0;
    if (rank() == 0) {
      for (int index = 0; index < 4; ++index) {
        peer.offer(layer(index), {}, index % 2 == 0);
      }
      return;
    }
    LocalTensor wider = layer(1);
    wider.spec.dtype = DType::float32;
    peer.want(layer(0), {}, true);
    peer.want(wider, {}, true);
    third = peer.want_reversed(layer(2));
    fourth = peer.want_reversed(layer(3));
  }

  void start() {
    peer.connect();
    peer.update(1);
  }

  /// Of all that reaches this rank over the wire.
  void damage(const Damage& harm) const {
    peer.tap->damages = harm;
    tap_gpu_transport(harm);
  }
  /// Nobody relays what reaches the last rank, so the damage is its alone.
  void damage_last_rank(const Damage& harm) const { damage(is_last() ? harm : Damage()); }

  void expect_unharmed(Version version) {
    EXPECT_TRUE(peer.serves(version));
    peer.write_sources(version);
    EXPECT_NO_THROW(peer.check());
  }

  void expect_shut() const {
    EXPECT_TRUE(rank() == 0 || !gate().try_enter());
    EXPECT_TRUE(rank() == 0 || !gate().version());
  }

  Gate gate() const { return peer.broadcaster->gate(); }

  Peer peer;
  std::shared_ptr<Reversed> third = std::make_shared<Reversed>();
  std::shared_ptr<Reversed> fourth = std::make_shared<Reversed>();
};

void flip_a_bit(std::span<std::byte> bytes) { bytes[bytes.size() / 2] ^= std::byte{1}; }

class Staging : public FourLayers {
 protected:
  Staging() : FourLayers(Mode::staged) {}

  /// Both ends gain a tensor that the engine keeps in `runtime`.
  void add(const LocalTensor& tensor, const Tensors& runtime,
           const std::shared_ptr<const Layout>& layout = plain_layout()) {
    if (rank() == 0) {
      peer.offer(tensor);
    } else {
      peer.rollout->parameters.push_back({tensor.spec.name, {tensor}, runtime, layout});
    }
  }
};

TEST_F(Staging, GenerationGoesOnDuringTheTransferAndSeesOnlyWholeVersions) {
  std::atomic<int> steps = 0;
  std::atomic<Version> seen = 0;
  start();
  // By now three layers have arrived, and the transfer cannot end until there are more steps.
  fourth->before_post_process = [&] {
    const int before = steps;
    EXPECT_TRUE(eventually([&] { return steps > before + 2; }));
  };
  const std::jthread generation([&](const std::stop_token& stop) {
    while (rank() > 0 && !stop.stop_requested()) {
      if (const auto step = gate().try_enter(5ms)) {
        EXPECT_TRUE(peer.holds(step->version()));
        seen = step->version();
        ++steps;
      }
      std::this_thread::sleep_for(1ms);
    }
  });
  for (Version version = 2; version <= 8; ++version) {
    peer.update(version);
  }
  EXPECT_TRUE(rank() == 0 || eventually([&] { return seen == 8; }));
}

TEST_F(Staging, ThePauseLeavesOutTheTransfer) {
  std::string calls;
  fourth->before_post_process = [&] { calls += "post-process "; };
  if (peer.rollout) {
    peer.rollout->pause = [&] { calls += "pause "; };
    peer.rollout->invalidate_caches = [&] { calls += "invalidate "; };
    peer.rollout->resume = [&](Version version) {
      calls += "resume";
      EXPECT_TRUE(peer.holds(version));
    };
  }
  start();
  calls.clear();
  const Report report = peer.update(2);
  EXPECT_EQ(calls, rank() == 0 ? "" : "post-process pause invalidate resume");
  EXPECT_LE(report.pause_seconds, report.phases.drain + report.phases.resume);
}

TEST_F(Staging, AFailureAtAnyPointBeforeTheCommitLeavesTheOldVersionServing) {
  std::string failing;
  const auto hook = [&](const char* name) {
    return [&failing, name](auto... /*unused*/) {
      if (failing == name && (rank() == 0 || is_last())) {
        throw std::runtime_error(text("no luck in ", name));
      }
    };
  };
  third->before_post_process = hook("third");
  fourth->before_post_process = hook("fourth");
  if (rank() == 0) {
    peer.trainer->source_ready = hook("source_ready");
  } else {
    peer.rollout->target_ready = hook("target_ready");
    peer.rollout->pause = hook("pause");
    peer.rollout->invalidate_caches = hook("invalidate_caches");
  }
  start();
  for (const char* point :
       {"source_ready", "target_ready", "third", "fourth", "pause", "invalidate_caches"}) {
    SCOPED_TRACE(point);
    failing = point;
    EXPECT_THAT([&] { peer.update(2); }, throws<HookError>(text("no luck in ", point)));
    failing.clear();
    expect_unharmed(1);
    // Nor does a later commit bring out what the failure left in the twins.
    peer.update(1, {{"layer0"}});
    expect_unharmed(1);
  }
  peer.update(3);
  expect_unharmed(3);
}

TEST_F(Staging, ARankThatIsStuckInMidTransferStopsNoEngine) {
  peer.options.timeout = 2s;
  start();
  if (rank() == 1) {
    third->before_post_process = barrier;  // until everybody else has given up
  }
  EXPECT_THAT([&] { peer.update(2); },
              throws<LostRankError>("rank 1 on host made no progress while transferring"));
  if (rank() != 1) {
    barrier();
  }
  third->before_post_process = {};
  expect_unharmed(1);
  peer.update(3);
  expect_unharmed(3);
}

TEST_F(Staging, ARankInDoubtStaysShutUntilTheNextUpdate) {
  peer.options.timeout = 2s;
  start();
  if (rank() == 1) {
    peer.tap->loses = [deaf = false](const Bytes& message) mutable {
      return deaf = deaf || orders(message, Phase::resume);
    };
    EXPECT_THROW(peer.update(2), InDoubtError);
    peer.tap->loses = {};
    expect_shut();
  } else {
    EXPECT_THROW(peer.update(2), LostRankError);
    EXPECT_TRUE(peer.serves(2));
  }
  barrier();
  // Its other layers are not those of the others.
  EXPECT_THAT([&] { peer.update(3, {{"layer0"}}); }, throws<PlanError>("rank 1", "full update"));
  EXPECT_TRUE(rank() != 1 || !gate().try_enter());
  peer.update(4);
  expect_unharmed(4);
}

TEST_F(Staging, TwinsAreKeptUntilAReleaseOrASleep) {
  struct Spy : Layout {
    void post_process(const Parameter& parameter, const Tensors& canonical) const override {
      parameter.runtime[0].copy_(canonical[0]);
      twin = parameter.runtime[0].storage().getWeakStorageImpl();
      address = parameter.runtime[0].data_ptr();
    }
    mutable std::optional<c10::weak_intrusive_ptr<c10::StorageImpl>> twin;
    mutable void* address = nullptr;
  };
  const auto spy = std::make_shared<Spy>();
  const at::Tensor runtime = poisoned({8, 64}, DType::bfloat16);
  add(layer(4), {runtime}, spy);
  if (peer.rollout) {
    peer.rollout->memory.unmap = peer.rollout->memory.map = [](const std::string&) {};
  }
  start();
  const void* first = spy->address;
  peer.update(2);
  EXPECT_EQ(spy->address, first);
  EXPECT_NE(spy->address, runtime.data_ptr());

  for (const int level : {0, 1, 2}) {
    if (peer.rollout) {
      EXPECT_FALSE(spy->twin.value().expired());
      level == 0 ? peer.broadcaster->release() : peer.broadcaster->sleep(level);
      EXPECT_TRUE(spy->twin.value().expired());
      peer.broadcaster->wake_up();
    }
    if (level < 2) {
      peer.update(3, {{"layer0"}});
      EXPECT_TRUE(peer.holds([](const Part& it) { return it.tensor.name == "layer0" ? 3 : 2; }));
    }
    peer.update(2);
    expect_unharmed(2);
  }
}

TEST_F(Staging, WhatALayoutNeverWritesKeepsItsPresentValueAndAliasesStayAliases) {
  /// Writes its first tensor. The second is a view of that, and the third is the engine's own.
  struct Modest : Layout {
    std::vector<TensorSpec> runtime_specs(const std::vector<LocalTensor>& it) const override {
      return {it[0].spec, {"view", DType::bfloat16, {64, 4}}, {"counter", DType::int32, {2}}};
    }
    void post_process(const Parameter& parameter, const Tensors& canonical) const override {
      parameter.runtime[0].copy_(canonical[0]);
    }
  };
  const at::Tensor weight = poisoned({8, 64}, DType::bfloat16);
  const at::Tensor counter = poisoned({2}, DType::int32);
  add(layer(4), {weight, weight.narrow(0, 2, 4).t(), counter}, std::make_shared<Modest>());
  peer.connect();
  for (const Version version : {1, 2}) {
    counter.fill_(version);
    peer.update(version);
    EXPECT_TRUE(rank() == 0 || same_bytes(weight, cold_load(layer(4), version)));
    EXPECT_EQ(counter.sum().item<int>(), 2 * version);
  }
}

TEST_F(Staging, InferenceTensorsLeavesAndInterleavedViewsAreWrittenWhereverTheyNowLie) {
  const at::Tensor inference = [] {
    const c10::InferenceMode mode;
    return poisoned({8, 64, 3}, DType::bfloat16);
  }();
  const at::Tensor leaf = poisoned({8, 128}, DType::bfloat16).narrow(1, 0, 64).detach();
  add(layer(4), {inference.select(2, 0)});
  add(layer(5), {inference.select(2, 2)});
  add(layer(6), {leaf.set_requires_grad(true)});
  peer.connect();
  for (const Version version : {1, 2}) {
    peer.update(version);
    if (rank() > 0) {
      EXPECT_TRUE(same_bytes(inference.select(2, 0), cold_load(layer(4), version)));
      EXPECT_TRUE(same_bytes(inference.select(2, 1), poisoned({8, 64}, DType::bfloat16)));
      EXPECT_TRUE(same_bytes(inference.select(2, 2), cold_load(layer(5), version)));
      EXPECT_TRUE(same_bytes(leaf.detach(), cold_load(layer(6), version)));
    }
    leaf.set_data(poisoned({8, 64}, DType::bfloat16));
  }
}

TEST_F(Staging, ALayoutThatWritesElsewhereIsRefusedByName) {
  struct Loader : Reversed {
    bool stageable() const override { return !is_last(); }
  };
  add(layer(4), {poisoned({64, 8}, DType::bfloat16)},
      transposed_layout(std::make_shared<Loader>()));
  EXPECT_THAT([&] { peer.connect(); },
              throws<UsageError>(text("rank ", size() - 1), "layer4 cannot be staged"));
  peer.options.mode = Mode::in_place;
  start();
}

class EitherMode : public FourLayers, public testing::WithParamInterface<Mode> {
 protected:
  EitherMode() : FourLayers(GetParam()) {}

  /// What version 1 should have become once an update has failed in its transfer.
  void expect_nothing_published() {
    GetParam() == Mode::staged ? expect_unharmed(1) : expect_shut();
  }
};

using FieldFaults = EitherMode;
INSTANTIATE_TEST_SUITE_P(Modes, FieldFaults, kModes, name_mode);

TEST_P(FieldFaults, TornUpdate) {
  std::vector<Version> published;
  if (peer.rollout) {
    peer.rollout->resume = [&](Version version) { published.push_back(version); };
  }
  start();
  if (rank() == 1) {
    third->before_post_process = [] { throw std::runtime_error("layer 2 is broken"); };
  }
  EXPECT_THAT([&] { peer.update(2); }, throws<HookError>("rank 1", "layer 2 is broken"));
  third->before_post_process = {};
  if (peer.rollout) {
    peer.broadcaster->wake_up();  // the nearest thing to asking it to resume
  }
  expect_nothing_published();
  EXPECT_THAT(published, testing::Not(testing::Contains(2)));
  peer.update(2);
  expect_unharmed(2);
}

using Checksums = EitherMode;
INSTANTIATE_TEST_SUITE_P(Modes, Checksums, kModes, name_mode);

TEST_P(Checksums, OneFlippedBitInAnyBucketFailsTheUpdateEverywhereAndIsNeverServed) {
  for (const Schedule schedule : {Schedule::relay, Schedule::broadcast}) {
    peer.options.schedule = schedule;
    start();
    for (int bucket = 0; bucket < 4; ++bucket) {
      damage_last_rank([bucket, next = 0](std::span<std::byte> bytes) mutable {
        if (next++ == bucket) {
          flip_a_bit(bytes);
        }
      });
      EXPECT_THAT([&] { peer.update(2); },
                  throws<ChecksumError>(text("reached rank ", size() - 1, " on host from rank 0")));
      damage_last_rank({});
      expect_nothing_published();
    }
    peer.update(2);
    expect_unharmed(2);
  }
}

TEST_P(Checksums, StaleRepeatedAndExchangedBucketsShow) {
  std::vector<Bytes> first;  // the buckets of version 1
  peer.connect();
  damage_last_rank([&](auto bytes) { first.emplace_back(bytes.begin(), bytes.end()); });
  peer.update(1);
  const auto replay = [&](Version version, std::array<int, 4> order) {
    damage_last_rank([&first, order, next = 0](std::span<std::byte> bytes) mutable {
      if (const int bucket = order.at(next++); bucket >= 0) {
        std::ranges::copy(first.at(bucket), bytes.begin());
      }
    });
    peer.update(version);
  };
  EXPECT_NO_THROW(replay(1, {0, 1, 2, 3}));
  EXPECT_THROW(replay(2, {-1, -1, 2, -1}), ChecksumError);
  EXPECT_THROW(replay(1, {0, 0, 2, 3}), ChecksumError);
  EXPECT_THROW(replay(1, {1, 0, 2, 3}), ChecksumError);
  EXPECT_THROW(replay(1, {3, 2, 1, 0}), ChecksumError);
  damage_last_rank({});
  expect_nothing_published();
}

TEST_P(Checksums, ARankThatReadsItsNeighboursRingHasItsOwn) {
  peer.options.share_rings = true;
  peer.tap->host = rank() == 0 ? "near" : "far";
  share_device(rank() == 0 ? 0 : 1);
  start();
  if (rank() == 1) {
    damage(flip_a_bit);
  }
  EXPECT_THAT([&] { peer.update(2); },
              throws<ChecksumError>("rank 1 on far from rank 0", "rank 2 on far from rank 0"));
  damage({});
  expect_nothing_published();
}

TEST_P(Checksums, WithoutThemDamagePassesUnseenUntilACheck) {
  peer.options.checksums = false;
  start();
  damage_last_rank(flip_a_bit);
  peer.update(2);
  EXPECT_EQ(static_cast<bool>(peer.serves(2)), !is_last());
  EXPECT_THROW(peer.check(), MismatchError);
}

using Async = EitherMode;
INSTANTIATE_TEST_SUITE_P(Modes, Async, kModes, name_mode);

TEST_P(Async, TheShardsMayChangeOnceTheSourceIsFreeThoughTheUpdateGoesOn) {
  if (rank() == 0) {
    peer.trainer->source_ready = [&, caller = std::this_thread::get_id()](Version version) {
      EXPECT_EQ(std::this_thread::get_id(), caller);
      peer.write_sources(version);
    };
  } else {
    peer.rollout->resume = [](Version) { barrier(); };
  }
  peer.connect();
  for (const Version version : {1, 2}) {
    if (rank() > 0) {
      peer.update(version);
      EXPECT_TRUE(peer.serves(version));
      continue;
    }
    const PendingUpdate pending = peer.broadcaster->update_async(version);
    pending.wait_source_free();
    peer.write_sources(99);
    EXPECT_TRUE(pending.source_free());
    EXPECT_FALSE(pending.done());
    barrier();
    EXPECT_EQ(pending.result().version, version);
  }
}

TEST_P(Async, ASecondCallIsRefusedAndTheFirstGoesOn) {
  start();
  if (rank() > 0) {
    barrier();
    peer.update(2);
  } else {
    peer.write_sources(2);
    const PendingUpdate pending = peer.broadcaster->update_async(2, {"layer3"});
    EXPECT_THROW(std::ignore = peer.broadcaster->update_async(3), UsageError);
    EXPECT_THROW(peer.broadcaster->update(3), UsageError);
    EXPECT_THROW(peer.broadcaster->check(), UsageError);
    EXPECT_FALSE(pending.source_free());
    barrier();
    EXPECT_EQ(pending.result().version, 2);
  }
  EXPECT_TRUE(peer.holds([](const Part& part) { return part.tensor.name == "layer3" ? 2 : 1; }));
  peer.update(4);  // as soon as the report is ready
  EXPECT_TRUE(peer.serves(4));
}

TEST_P(Async, ErrorsOfEitherEndComeWithTheReportAndFreeTheSource) {
  std::optional<int> failing;
  const auto hook = [&](auto... /*unused*/) {
    if (failing == rank()) {
      throw std::runtime_error("no luck");
    }
  };
  third->before_post_process = hook;
  if (rank() == 0) {
    peer.trainer->source_ready = hook;
  }
  start();
  const auto update = [&] {
    if (rank() > 0) {
      return peer.update(2);
    }
    const PendingUpdate pending = peer.broadcaster->update_async(2);
    pending.wait_source_free();
    return pending.result();
  };
  for (const int culprit : {0, 1}) {
    failing = culprit;
    EXPECT_THAT(update, throws<HookError>(text("rank ", culprit), "no luck"));
  }
  failing.reset();
  expect_nothing_published();
}

TEST_P(Async, AFailureThatNobodyAsksAboutIsLogged) {
  if (rank() == 0) {
    peer.trainer->source_ready = [](Version) { throw std::runtime_error("no\x1b luck"); };
  }
  peer.connect();
  if (rank() > 0) {
    EXPECT_THROW(peer.update(1), HookError);
    return;
  }
  testing::internal::CaptureStderr();
  std::ignore = peer.broadcaster->update_async(1);
  EXPECT_THAT(testing::internal::GetCapturedStderr(),
              testing::ContainsRegex(R"(nobody asked for its result.*no\\x1b luck)"));
}

TEST_P(Async, AStreamOrAnEngineCannotSend) {
  if (rank() == 0) {
    const auto open = [] {
      return [next = 0]() mutable -> std::optional<Stream::Item> {
        const LocalTensor tensor = layer(next++);
        return next > 4 ? std::nullopt
                        : std::optional(Stream::Item(tensor.spec.name, cold_load(tensor, 1)));
      };
    };
    peer.trainer = {.stream = Stream{.open = open}};
  }
  peer.connect();
  EXPECT_THAT([&] { std::ignore = peer.broadcaster->update_async(1); },
              throws<UsageError>(rank() == 0 ? "tream" : "trainer rank"));
  peer.update(1);
  EXPECT_TRUE(peer.serves(1));
}

TEST_P(Async, NcclOverlapsOtherWorkOnlyIfItIsAskedForByName) {
  peer.options.transport = Transport::automatic;
  peer.connect();
  const bool is_nccl = peer.broadcaster->transport() == Transport::nccl;
  EXPECT_EQ(is_nccl, has_gpu() && GetParam() == Mode::in_place);
  if (rank() > 0) {
    peer.update(1);
  } else if (is_nccl) {
    EXPECT_THAT([&] { std::ignore = peer.broadcaster->update_async(1); },
                throws<UsageError>("NCCL"));
    peer.update(1);
  } else {
    peer.write_sources(1);
    EXPECT_EQ(peer.broadcaster->update_async(1).result().version, 1);
  }
  EXPECT_TRUE(peer.serves(1));
}

}  // namespace
}  // namespace weightcast::test
