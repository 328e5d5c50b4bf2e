// Hot updates of runtime layouts, whole and partial, where other tools have gone wrong. Rank 0 is
// the trainer.
#include <gtest/gtest.h>

#include <limits>
#include <map>

#include "base/text.hpp"
#include "base/throws.hpp"
#include "plan/cluster.hpp"
#include "update/parameters.hpp"
#include "update/peer.hpp"
#include "weightcast/layouts.hpp"

namespace weightcast::test {
namespace {

/// A layout made of a function, whose runtime tensors are the canonical ones and one more.
class Deriving final : public Layout {
 public:
  using Derive = std::function<at::Tensor(const Tensors&)>;
  Deriving(TensorSpec derived, Derive derive)
      : derived_(std::move(derived)), derive_(std::move(derive)) {}

  bool in_place() const override { return true; }
  std::vector<TensorSpec> runtime_specs(const std::vector<LocalTensor>& canonical) const override {
    std::vector<TensorSpec> specs = Layout::runtime_specs(canonical);
    specs.push_back(derived_);
    return specs;
  }
  Tensors restore(const Parameter& parameter, Overwrite /*overwrite*/) const override {
    return {parameter.runtime.begin(), parameter.runtime.end() - 1};
  }
  void post_process(const Parameter& parameter, const Tensors& canonical) const override {
    parameter.runtime.back().copy_(derive_(canonical));
  }

 private:
  TensorSpec derived_;
  Derive derive_;
};

class Reload : public testing::TestWithParam<Mode> {
 protected:
  Reload() { peer.options.mode = GetParam(); }

  /// The trainer holds its tensors whole, and every other rank has the parameter.
  Parameter add(const std::vector<LocalTensor>& canonical,
                const std::shared_ptr<const Layout>& layout) {
    Parameter parameter = poisoned_parameter(canonical, layout);
    if (rank() > 0) {
      (peer.rollout ? *peer.rollout : peer.rollout.emplace()).parameters.push_back(parameter);
      return parameter;
    }
    for (const LocalTensor& tensor : canonical) {
      for (const Part& part : tensor.parts) {
        peer.offer(local(part.tensor));
      }
    }
    return parameter;
  }

  /// Sends those tensors, or all. Then each must be of the version in which it was last sent.
  void update(Version version, const std::optional<std::vector<std::string>>& only = {}) {
    peer.update(version, only);
    if (!only) {
      versions_.clear();
      full_version_ = version;
    }
    for (const std::string& name : only.value_or(std::vector<std::string>())) {
      versions_[name] = version;
    }
    for (const Parameter& parameter : peer.rollout.value_or(Rollout()).parameters) {
      EXPECT_TRUE(equals_cold_load(parameter, [&](const Part& part) {
        return versions_.try_emplace(part.tensor.name, full_version_).first->second;
      }));
    }
  }

  static LocalTensor kv_b() {
    LocalTensor tensor =
        as(Role::latent_up, local({"kv_b_proj.weight", DType::bfloat16, {32, 16}}));
    tensor.head = {8, 8};
    return tensor;
  }

  Peer peer;

 private:
  std::map<std::string, Version> versions_;
  Version full_version_ = 0;
};

INSTANTIATE_TEST_SUITE_P(Modes, Reload, kModes, name_mode);

TEST_P(Reload, GoingBackToAVersionEqualsItsColdLoadInEveryLayout) {
  struct SwappedHalves : Layout {
    void post_process(const Parameter& parameter, const Tensors& canonical) const override {
      parameter.runtime[0].copy_(canonical[0].roll(canonical[0].size(1) / 2, 1));
    }
  };
  add({w13(4, 64, 128)}, std::make_shared<SwappedHalves>());
  for (const char* names : {"flashinfer", "int4", "transposed", "fp8-tensor", "int4,transposed"}) {
    add({w13(4, 64, 128)}, layout_rule(names)({w13(4, 64, 128)}));
  }
  peer.options.bucket_bytes = 10000;
  peer.connect();
  for (const Version version : {1, 2, 1}) {
    update(version);
    peer.check();
  }
}

TEST_P(Reload, OneExpertCanBeRewrittenInsideALayoutThatInverts) {
  add({w13(2, 20, 64)}, flashinfer_layout());
  add({w13(2, 20, 64)}, transposed_layout());
  peer.connect();
  update(1);
  update(2, {{"up1"}});
}

TEST_P(Reload, APartialWriteToALossyParameterIsRefusedWithNothingTouched) {
  add({w13(2, 128, 128)}, fp8_layout());
  peer.connect();
  update(1);
  EXPECT_THAT([&] { peer.update(2, {{"up1"}}); }, throws<PlanError>("cannot be inverted", "w13"));
  EXPECT_TRUE(peer.serves(1));
}

TEST_P(Reload, AStoredFp8WeightIsNeverSentWithoutItsScale) {
  add({local({"w", DType::float8_e4m3fn, {256, 256}}),
       local({"w_scale_inv", DType::float32, {2, 2}})},
      stored_fp8_layout());
  peer.connect();
  update(1);
  EXPECT_THAT([&] { peer.update(2, {{"w"}}); }, throws<PlanError>("cannot be inverted", ": w "));
  update(3, {{"w", "w_scale_inv"}});
  peer.check();
}

TEST_P(Reload, StoredFp8AndWhatMlaDerivesFromItTakeDeltas) {
  LocalTensor codes = as(Role::latent_up, local({"kv_b", DType::float8_e4m3fn, {256, 256}}));
  codes.head = {64, 64};
  add({codes, as(Role::scale, local({"kv_b_scale_inv", DType::float32, {2, 2}}))},
      mla_layout(stored_fp8_layout()));
  add({local({"w", DType::float8_e4m3fn, {256, 256}}),
       local({"w_scale_inv", DType::float32, {2, 2}})},
      stored_fp8_layout());
  peer.options.delta = true;
  peer.connect();
  update(1);
  const Report report = peer.update(kNudged);
  EXPECT_EQ(report.delta_buckets, report.buckets);
  update(kNudged + 1);
  peer.check();
}

TEST_P(Reload, ANanThatReachesAQuantiserFailsTheUpdateByName) {
  add({w13(2, 128, 128)}, fp8_layout());
  bool diverged = true;
  if (rank() == 0) {
    peer.trainer->non_finite = {"up1"};
    peer.trainer->source_ready = [&](Version) {
      if (diverged) {
        peer.trainer->shards[3].view[5][7].fill_(std::numeric_limits<float>::quiet_NaN());
      }
    };
  }
  peer.connect();
  EXPECT_THAT([&] { peer.update(1); }, throws<HookError>("up1"));
  EXPECT_TRUE(rank() == 0 || !peer.broadcaster->gate().try_enter());
  diverged = false;
  update(2);
}

TEST_P(Reload, WhatIsNotWrittenIsNeverPostProcessedAgain) {
  const auto sent = std::make_shared<Reversed>();
  const auto left = std::make_shared<Reversed>();
  add({local({"sent", DType::bfloat16, {8, 8}})}, sent);
  const Parameter draft = add({local({"draft", DType::bfloat16, {8, 8}})}, left);
  peer.connect();
  peer.update(1);
  const at::Tensor before = draft.runtime[0].clone();
  for (const Version version : {2, 3, 4}) {
    peer.update(version, {{"sent", "sent"}});
  }
  EXPECT_TRUE(same_bytes(draft.runtime[0], before));
  EXPECT_EQ(sent->post_processes, rank() == 0 ? 0 : 4);
  EXPECT_EQ(left->restores + left->post_processes, rank() == 0 ? 0 : 2);
}

TEST_P(Reload, AnAdapterAloneReachesTheMergedWeightExactlyOnce) {
  const std::vector lora{local({"w", DType::float32, {16, 16}}),
                         local({"a", DType::float32, {2, 16}}),
                         local({"b", DType::float32, {16, 2}})};
  const auto merge = [](const Tensors& it) { return it[0].add(it[2].mm(it[1]), 0.5); };
  const Parameter merged = add(lora, std::make_shared<Deriving>(lora[0].spec, merge));
  peer.connect();
  update(1);
  for (const Version version : {2, 3}) {
    update(version, {{"b"}});
  }
  const at::Tensor expected =
      merge({cold_load(lora[0], 1), cold_load(lora[1], 1), cold_load(lora[2], 3)});
  EXPECT_TRUE(rank() == 0 || same_bytes(merged.runtime.back(), expected));

  // Sending the frozen base in its place changes nothing, and the report says so.
  const auto send_base = [&] {
    return rank() == 0 ? peer.broadcaster->update(4, {"w"}) : peer.update(4);
  };
  send_base();
  EXPECT_FALSE(send_base().changed);
}

TEST_P(Reload, OneTransferUpdatesTheTargetAndItsDraftAndTiedWeightsStayTied) {
  const LocalTensor embedding = local({"embedding", DType::bfloat16, {32, 8}});
  const LocalTensor own = local({"draft.fc", DType::bfloat16, {8, 16}});
  if (rank() == 0) {
    peer.offer(embedding);
    peer.offer(own);
  } else {
    const at::Tensor shared = peer.want(embedding, {}, true);
    peer.want(embedding, shared, true);  // the draft's, and the tied head's
    peer.want(embedding, {}, true);      // a copy that is kept apart
    peer.want(own, {}, true);
  }
  peer.connect();
  EXPECT_EQ(peer.update(1).bytes_received_max, embedding.spec.bytes() + own.spec.bytes());
  EXPECT_TRUE(peer.holds(1));
  peer.update(2, {{"embedding"}});
  EXPECT_TRUE(peer.holds([](const Part& part) { return part.tensor.name == "embedding" ? 2 : 1; }));
}

TEST_P(Reload, DerivedWeightsFollowTheirSourceAtTheSameAddresses) {
  const Parameter attention = add({kv_b()}, mla_layout());
  const auto pad = [](const Tensors& it) {
    const at::Tensor padded = it[0].new_zeros({8});
    padded.narrow(0, 0, 4).copy_(it[0].narrow(0, 4 * (rank() % 2), 4));
    return padded;
  };
  const LocalTensor sink = local({"sink", DType::float32, {8}});
  const Parameter sinks = add({sink}, std::make_shared<Deriving>(sink.spec, pad));
  // What a captured graph holds.
  const at::Tensor keys = attention.runtime[1].view({2, 8, 16});
  const at::Tensor values = attention.runtime[2].view({2, 16, 8});
  peer.connect();
  update(1);
  update(2, {{"sink"}});
  update(2, {{"kv_b_proj.weight"}});
  peer.check();

  const at::Tensor heads = cold_load(kv_b(), 2).view({2, 16, 16});
  if (rank() > 0) {
    EXPECT_TRUE(same_bytes(keys, heads.narrow(1, 0, 8)));
    EXPECT_TRUE(same_bytes(values, heads.narrow(1, 8, 8).transpose(1, 2)));
  }
  (rank() == 1 ? attention : sinks).runtime.back().zero_();
  EXPECT_THAT([&] { peer.check(); },
              throws<MismatchError>("kv_b_proj.weight (on rank 1)", "sink (on rank 2)"));
}

TEST_P(Reload, PaddingIsZeroAfterEveryUpdateEvenInWokenMemory) {
  const Parameter experts = add({w13(2, 20, 64)}, flashinfer_layout());
  peer.connect();
  for (const Version version : {1, 2}) {
    update(version);
    if (rank() > 0) {
      const at::Tensor live_rows = experts.runtime[0].view(at::kShort).ne(0).any(-1);
      EXPECT_EQ(live_rows.sizes(), at::IntArrayRef({2, 1, 256}));
      EXPECT_EQ(live_rows.sum().item<std::int64_t>(), 2 * 2 * 20);
      peer.broadcaster->sleep(2);
      peer.broadcaster->wake_up();
      experts.runtime[0].view(at::kByte).fill_(0xFF);
    }
  }
}

TEST_P(Reload, OnlyTheRouterIsLeftUnquantisedAndEndsThatDisagreeAreRefused) {
  const LocalTensor router = local({"mlp.gate.weight", DType::bfloat16, {4, 128}});
  const LocalTensor mlp =
      as(Role::projection, local({"mlp.gate_up_proj.weight", DType::bfloat16, {256, 128}}));
  const LayoutRule rule = layout_rule("fp8-block");
  EXPECT_EQ(add({router}, rule({router})).runtime[0].scalar_type(), at::kBFloat16);
  EXPECT_EQ(add({mlp}, rule({mlp})).runtime[0].scalar_type(), at::kFloat8_e4m3fn);
  peer.connect();
  update(1);

  if (rank() == 0) {  // FP8, with no scale
    peer.trainer->shards.back().view = poisoned({256, 128}, DType::float8_e4m3fn);
    peer.trainer->shards.back().dtype.reset();
  }
  EXPECT_THAT([&] { peer.connect(); },
              throws<PlanError>("mlp.gate_up_proj.weight", "bfloat16", "float8_e4m3fn"));
}

TEST_P(Reload, EveryReplicaOfAnExpertFollowsThePlacementOfTheDay) {
  std::vector<int> placement{0, 1, 2, 3, 0, 1};
  const auto place = [&](const Tensors& it) {
    const at::Tensor slots = it[0].new_empty({6, 8, 8});
    for (int slot = 0; slot < 6; ++slot) {
      slots[slot].copy_(it[0][placement[slot]]);
    }
    return slots;
  };
  const LocalTensor experts = w13(4, 4, 8);
  const Parameter placed =
      add({experts},
          std::make_shared<Deriving>(TensorSpec{"slots", DType::bfloat16, {6, 8, 8}}, place));
  peer.connect();
  update(1);
  placement = {3, 1, 0, 2, 2, 3};
  EXPECT_THAT([&] { peer.check(); }, throws<MismatchError>("w13"));
  update(2);
  for (int slot = 0; rank() > 0 && slot < 6; ++slot) {
    EXPECT_TRUE(same_bytes(placed.runtime.back()[slot], cold_load(experts, 2)[placement[slot]]));
  }
}

TEST_P(Reload, FrozenPartsAreLostToALayoutThatFailsPartWayUnlessItIsStaged) {
  bool fails = true;
  const auto derive = [&](const Tensors& it) {
    if (fails) {
      it[1].zero_();
      throw std::runtime_error("no memory");
    }
    return it[0];
  };
  const LocalTensor base = local({"base", DType::float32, {4}});
  const Parameter parameter = add({local({"tuned", DType::float32, {4}}), base},
                                  std::make_shared<Deriving>(base.spec, derive));
  (rank() == 0 ? peer.trainer->ignore : peer.rollout->frozen) = {"base"};
  parameter.runtime[1].copy_(cold_load(base, 2));
  peer.connect();
  EXPECT_THROW(peer.update(1), HookError);
  fails = false;
  if (GetParam() == Mode::staged) {
    update(2);
  } else {
    EXPECT_THAT([&] { peer.update(2); }, throws<PlanError>("tuned", "load that engine again"));
  }
}

}  // namespace
}  // namespace weightcast::test
