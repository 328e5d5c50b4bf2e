// Updates that overlap generation, and what a failed one leaves.
#include <gtest/gtest.h>

#include <atomic>
#include <thread>

#include "base/throws.hpp"
#include "support/eventually.hpp"
#include "support/gpu.hpp"
#include "update/parameters.hpp"
#include "update/staged_layers.hpp"
#include "weightcast/layouts.hpp"

namespace weightcast::test {
namespace {

using namespace std::chrono_literals;
using commit::Phase;

TEST_F(Staging, OnWaitCannotStopTheCopyOfACommittedVersion) {
  std::atomic<bool> is_committed = false;
  peer.options.on_wait = [&] {
    if (is_committed && !gate().version()) {
      throw std::runtime_error("Ctrl-C");
    }
  };
  start();
  peer.tap->loses = [&](const Bytes& message) {
    if (is_last() && orders(message, Phase::resume)) {
      is_committed = true;
      enqueue(400ms, [] {});  // which the copy has to follow
    }
    return false;
  };
  peer.update(2);
  expect_unharmed(2);
}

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
    // Nor does a later commit bring out what the failure left in the shadows.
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

TEST_F(Staging, ARankInDoubtStaysClosedUntilTheNextUpdate) {
  peer.options.timeout = 2s;
  start();
  if (rank() == 1) {
    peer.tap->loses = [deaf = false](const Bytes& message) mutable {
      return deaf = deaf || orders(message, Phase::resume);
    };
    EXPECT_THROW(peer.update(2), InDoubtError);
    peer.tap->loses = nullptr;
    expect_closed_gate();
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

TEST_F(Staging, ShadowCopiesAreKeptUntilAReleaseOrASleep) {
  struct Spy : Layout {
    void post_process(const Parameter& parameter, const Tensors& canonical) const override {
      parameter.runtime[0].copy_(canonical[0]);
      shadow = parameter.runtime[0].storage().getWeakStorageImpl();
      address = parameter.runtime[0].data_ptr();
    }
    mutable std::optional<c10::weak_intrusive_ptr<c10::StorageImpl>> shadow;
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
      EXPECT_FALSE(spy->shadow.value().expired());
      level == 0 ? peer.broadcaster->release() : peer.broadcaster->sleep(level);
      EXPECT_TRUE(spy->shadow.value().expired());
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

TEST_F(Staging, OnTheHostALayoutOfGpuTensorsRunsInThePauseAndDeltasStillApply) {
  /// Keeps the canonical form, and notes whether it was given the engine's own tensor.
  struct Viewed : Layout {
    bool in_place() const override { return true; }
    Tensors restore(const Parameter& it, Overwrite /*unused*/) const override { return it.runtime; }
    void post_process(const Parameter& it, const Tensors& /*unused*/) const override {
      address = it.runtime[0].data_ptr();
    }
    mutable void* address = nullptr;
  };
  const auto viewed = std::make_shared<Viewed>();
  const at::Tensor live = to_device(poisoned({8, 64}, DType::bfloat16));
  add(layer(4), {live}, viewed);
  peer.options.delta = true;
  if (peer.rollout) {
    peer.rollout->stages_on_host = true;
  }
  start();
  for (const Version version : {kNudged, kNudged + 1}) {
    EXPECT_EQ(peer.update(version).delta_buckets, 2);
    EXPECT_TRUE(peer.serves(version));
    if (rank() > 0) {
      EXPECT_TRUE(same_bytes(to_host(live), cold_load(layer(4), version)));
      EXPECT_EQ(viewed->address == live.data_ptr(), has_gpu());
    }
  }
}

TEST_F(Staging, OnTheHostAQuantisedWeightIsKeptAsCodesAndScales) {
  const LocalTensor weight = local({"w", DType::bfloat16, {128, 256}});
  Parameter parameter = poisoned_parameter({weight}, fp8_layout());
  std::ranges::transform(parameter.runtime, parameter.runtime.begin(), to_device);
  add(weight, parameter.runtime, parameter.layout);
  if (peer.rollout) {
    peer.rollout->stages_on_host = true;
  }
  start();
  peer.update(2);
  expect_unharmed(2);
  std::ranges::transform(parameter.runtime, parameter.runtime.begin(), to_host);
  EXPECT_TRUE(rank() == 0 || equals_cold_load(parameter, [](const Part&) { return 2; }));
}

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

}  // namespace
}  // namespace weightcast::test
