// Deltas of codes and scales. Rank 0 trains, and each other rank is an engine.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/ops/randn.h>
#include <gtest/gtest.h>

#include <random>

#include "base/throws.hpp"
#include "update/parameters.hpp"
#include "update/peer.hpp"
#include "weightcast/layouts.hpp"

namespace weightcast::test {
namespace {

const TensorSpec kCodedWeight{"w", DType::bfloat16, {256, 1024}};

class QuantisedDeltas : public testing::TestWithParam<Mode> {
 protected:
  QuantisedDeltas() {
    peer.options.delta = true;
    peer.options.mode = GetParam();
    peer.options.bucket_bytes = 100'000;
  }

  /// Returns the report of the first update, which is dense.
  Report start(const char* layout, bool on_gpu) {
    const LocalTensor tensor = as(Role::projection, local(kCodedWeight));
    parameter = poisoned_parameter({tensor}, layout_rule(layout)({tensor}));
    for (at::Tensor& runtime : parameter.runtime) {
      runtime = on_gpu ? to_device(runtime) : runtime;
    }
    shard_ = on_gpu ? to_device(weight) : weight;
    if (rank() == 0) {
      peer.trainer = Trainer{.shards = {Shard::whole(kCodedWeight.name, shard_)}};
    } else {
      peer.rollout = Rollout{.parameters = {parameter}};
      peer.rollout->stages_on_host = is_last();
    }
    peer.connect();
    return update();
  }

  /// Moves 1% of the weights, mostly by one step, and sends them.
  Report update() {
    for (std::int16_t& bits : std::span(static_cast<std::int16_t*>(weight.data_ptr()),
                                        static_cast<std::size_t>(weight.numel()))) {
      if (random_() % 100 == 0) {
        const auto step = static_cast<int>(random_() % 100 < 88 ? 1 : 2 + (random_() % 7));
        bits = static_cast<std::int16_t>(bits + (random_() % 2 == 0 ? step : -step));
      }
    }
    modify(shard_, [&](const at::Tensor& it) { it.copy_(weight); });
    return rank() == 0 ? peer.broadcaster->update(++version_) : peer.broadcaster->receive().value();
  }

  void expect_bytes_of_a_cold_load() const {
    const Parameter cold = poisoned_parameter(parameter.canonical, parameter.layout);
    cold.layout->post_process(cold, {weight});
    for (std::size_t i = 0; rank() > 0 && i < cold.runtime.size(); ++i) {
      EXPECT_TRUE(same_bytes(to_host(parameter.runtime[i]), cold.runtime[i])) << "tensor " << i;
    }
  }

  Peer peer;
  Parameter parameter;
  at::Tensor weight =
      at::randn(kCodedWeight.shape, at::detail::createCPUGenerator(1)).to(at::kBFloat16);

 private:
  at::Tensor shard_;
  std::minstd_rand random_;
  Version version_ = 0;
};

INSTANTIATE_TEST_SUITE_P(Modes, QuantisedDeltas, kModes, name_mode);

TEST_P(QuantisedDeltas, AreAHundredTimesSmallerThanTheCodes) {
  for (const auto& [layout, on_gpu] : {std::pair("fp8-block", true),
                                       {"fp8-block,ue8m0,transposed", false},
                                       {"fp8-channel", false},
                                       {"int4", false}}) {
    SCOPED_TRACE(layout);
    const Report dense = start(layout, on_gpu);
    for (int step = 0; step < 2; ++step) {
      const Report delta = update();
      EXPECT_EQ(delta.delta_buckets, delta.buckets);
      EXPECT_TRUE(delta.dense_bytes.empty());
      EXPECT_GT(delta.bytes_received_max, 0);
      EXPECT_LT(100 * delta.bytes_received_max, dense.bytes_received_max);
      expect_bytes_of_a_cold_load();
    }
    if (!on_gpu) {
      peer.check();
    }
  }
}

TEST_P(QuantisedDeltas, AWrongCodeOrScaleIsNeverServed) {
  start("fp8-block", true);
  for (const at::Tensor& runtime : parameter.runtime) {
    if (is_last()) {
      modify(runtime, [](const at::Tensor& it) { *static_cast<char*>(it.data_ptr()) ^= 0x40; });
    }
    EXPECT_THAT([&] { update(); }, throws<ChecksumError>(text("rank ", size() - 1)));
    EXPECT_TRUE(update().dense_bytes.contains(DenseCause::after_failure));
    expect_bytes_of_a_cold_load();
  }
}

}  // namespace
}  // namespace weightcast::test
