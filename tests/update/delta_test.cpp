// Updates that carry only changes. Ranks 0 and 1 are the trainer's, and split tensors by rows.
#include <gtest/gtest.h>

#include "base/text.hpp"
#include "base/throws.hpp"
#include "support/gpu.hpp"
#include "update/peer.hpp"
#include "weightcast/layouts.hpp"

namespace weightcast::test {
namespace {

constexpr std::int64_t kRows = 96;
constexpr std::int64_t kColumns = 200;

using DenseBytes = std::map<DenseCause, std::int64_t>;

TensorSpec tensor(const char* name, DType dtype) { return {name, dtype, {kRows, kColumns}}; }

struct Setting {
  Mode mode;
  Schedule schedule;
  bool share_rings;
  std::int64_t bucket_bytes;
  bool base_on_gpu = false;
};

class Deltas : public testing::TestWithParam<Setting> {
 protected:
  Deltas() {
    peer.options.delta = true;
    peer.options.mode = GetParam().mode;
    peer.options.schedule = GetParam().schedule;
    peer.options.share_rings = GetParam().share_rings;
    peer.options.bucket_bytes = GetParam().bucket_bytes;
    peer.options.delta_base_on_gpu = GetParam().base_on_gpu;
    const auto plain = {tensor("a", DType::bfloat16), tensor("b", DType::float32),
                        tensor("c", DType::uint8), tensor("d", DType::int64)};
    for (bool on_gpu = false; const TensorSpec& spec : plain) {
      on_gpu = !on_gpu;
      if (rank() < 2) {
        offer(spec, on_gpu);
      } else {
        // Only some columns, and those of "b" twice.
        peer.want(local(spec, Box{{0, 0}, {kRows, 120}}), {}, on_gpu);
        peer.want(local(spec, Box{{0, spec.name == "b" ? 100 : 120},
                                  {kRows, spec.name == "b" ? 100 : 80}}),
                  {}, !on_gpu);
      }
    }
    const TensorSpec turned = tensor("turned", DType::bfloat16);
    if (rank() < 2) {
      offer(turned, false);
    } else {
      peer.want_transposed(local(turned));
    }
  }

  void offer(const TensorSpec& spec, bool on_gpu) {
    peer.offer(local(spec, Box{{rank() * kRows / 2, 0}, {kRows / 2, kColumns}}), {}, on_gpu);
  }

  Report expect_update(Version version) {
    const Report report = peer.update(version);
    EXPECT_TRUE(peer.holds(version));
    return report;
  }

  void start() {
    peer.connect();
    dense = expect_update(1);
    EXPECT_EQ(dense.delta_buckets, 0);
    EXPECT_TRUE(dense.dense_bytes.contains(DenseCause::first_update));
  }

  /// What a report says of an update that goes dense altogether, for one cause.
  [[nodiscard]] DenseBytes all_for(DenseCause cause) const {
    return {{cause, dense.dense_bytes.at(DenseCause::first_update)}};
  }

  /// A new plan costs one dense update.
  void expect_healing() {
    const Report report = expect_update(kNudged + 1);
    EXPECT_EQ(report.delta_buckets, 0);
    EXPECT_EQ(report.dense_bytes, all_for(DenseCause::new_plan));
    EXPECT_GT(expect_update(kNudged + 2).delta_buckets, 0);
  }

  void expect_never_served() {
    EXPECT_THAT([&] { peer.update(kNudged); }, throws<ChecksumError>(text("rank ", size() - 1)));
    if (rank() >= 2) {
      EXPECT_EQ(peer.broadcaster->gate().version(),
                GetParam().mode == Mode::staged ? std::optional<Version>(1) : std::nullopt);
    }
  }

  Peer peer;
  Report dense;
};

TEST_P(Deltas, OnlyChangesTravel) {
  start();
  for (const Version version : {kNudged, kNudged + 1, Version{1}}) {
    const Report report = expect_update(version);
    EXPECT_EQ(report.delta_buckets, report.buckets);
    EXPECT_EQ(report.dense_bytes, DenseBytes());
    EXPECT_LT(report.bytes_received_max * 10, dense.bytes_received_max);
    EXPECT_TRUE(report.changed);
    peer.check();
  }
  const Report again = expect_update(1);
  EXPECT_EQ(again.bytes_received_max, 0);
  EXPECT_FALSE(again.changed);
}

TEST_P(Deltas, WhatChangedALotGoesDenseAndIsTheNextBase) {
  start();
  EXPECT_EQ(expect_update(2).bytes_received_max, dense.bytes_received_max);
  EXPECT_EQ(expect_update(1).dense_bytes, all_for(DenseCause::many_changes));
  EXPECT_GT(expect_update(kNudged).delta_buckets, 0);
}

TEST_P(Deltas, WhatCannotBeReadBackGoesDenseAlone) {
  const TensorSpec reversed = tensor("reversed", DType::bfloat16);
  LocalTensor widened = local(tensor("widened", DType::bfloat16));
  const TensorSpec coded = tensor("coded", DType::bfloat16);
  if (rank() < 2) {
    offer(coded, false);
    offer(reversed, false);
    offer(widened.spec, false);
  } else {
    peer.want_reversed(local(reversed));
    widened.spec.dtype = DType::float32;
    peer.want(widened);
    // The trainer's shards cut its one row of blocks.
    peer.rollout->parameters.push_back(
        Parameter::allocate({local(coded)}, fp8_layout(Fp8Scales::block), at::kCPU));
  }
  start();
  const Report report = expect_update(kNudged);
  EXPECT_GT(report.delta_buckets, 0);
  const DenseBytes expected{{DenseCause::quantised, coded.bytes()},
                            {DenseCause::layout, reversed.bytes()},
                            {DenseCause::cast, reversed.bytes()}};
  EXPECT_EQ(report.dense_bytes, expected);
  EXPECT_GE(report.bytes_received_max, 3 * reversed.bytes());
  EXPECT_LT(report.bytes_received_max, 4 * reversed.bytes());
  peer.check();
}

TEST_P(Deltas, AnEngineThatLostItsWeightsGetsEverything) {
  start();
  if (is_last() && !peer.options.gpu) {
    peer.broadcaster->sleep(2);
    peer.broadcaster->wake_up();
  }
  // The double has no allocator that could release its memory.
  EXPECT_EQ(expect_update(kNudged).dense_bytes,
            peer.options.gpu ? DenseBytes() : all_for(DenseCause::weights_lost));
  EXPECT_GT(expect_update(kNudged + 1).delta_buckets, 0);
}

TEST_P(Deltas, ABaseIsOfOneSubset) {
  start();
  EXPECT_EQ(peer.update(kNudged, {{"a"}}).delta_buckets, 0);
  EXPECT_GT(peer.update(kNudged + 1, {{"a"}}).delta_buckets, 0);
  EXPECT_TRUE(
      peer.holds([](const Part& part) { return part.tensor.name == "a" ? kNudged + 1 : 1; }));
  expect_healing();
}

TEST_P(Deltas, AWrongBaseIsNeverServed) {
  start();
  // Among them, each of the two places for one chunk.
  for (const auto& [parameter, column] : {std::pair(0, 5), {2, 110}, {3, 10}, {8, 3}}) {
    if (is_last()) {
      modify(peer.memory(parameter).select(1, column), [](const auto& it) { it.fill_(3); });
    }
    expect_never_served();
    EXPECT_EQ(expect_update(1).dense_bytes, all_for(DenseCause::after_failure));
  }
}

TEST_P(Deltas, AnEngineThatLeavesCostsOneDenseUpdate) {
  start();
  if (is_last()) {
    peer.broadcaster->leave();
  } else {
    expect_healing();
  }
}

class DamagedDeltas : public Deltas {};

TEST_P(DamagedDeltas, AreNeverServed) {
  start();
  for (const std::size_t eighths : {0, 2, 7}) {  // among the lengths, and the two kinds of part
    const auto damage = [eighths](std::span<std::byte> bytes) {
      bytes[bytes.size() * eighths / 8] ^= std::byte{0x21};
    };
    if (is_last()) {
      peer.tap->damages = damage;
      tap_gpu_transport(damage);
    }
    expect_never_served();
    peer.tap->damages = {};
    tap_gpu_transport({});
    EXPECT_EQ(expect_update(1).delta_buckets, 0);
  }
}

const auto kPrivate = testing::Values(Setting{Mode::in_place, Schedule::relay, false, 1 << 20},
                                      Setting{Mode::staged, Schedule::relay, false, 5000});
INSTANTIATE_TEST_SUITE_P(Private, Deltas, kPrivate);
INSTANTIATE_TEST_SUITE_P(Private, DamagedDeltas, kPrivate);
INSTANTIATE_TEST_SUITE_P(Other, Deltas,
                         testing::Values(Setting{Mode::in_place, Schedule::relay, true, 3000},
                                         Setting{Mode::in_place, Schedule::broadcast, false, 20000,
                                                 true}));

/// Every rank has two parameters in one memory. On rank 0 that is the trainer's shard too.
TEST(DeltasIntoSharedMemory, MayBeAppliedTwiceOrToTheNewVersion) {
  for (const Mode mode : {Mode::in_place, Mode::staged}) {
    Peer peer;
    peer.options.delta = true;
    peer.options.mode = mode;
    const LocalTensor tied = local(tensor("tied", DType::bfloat16));
    const at::Tensor shard = rank() == 0 ? peer.offer(tied, {}, true) : at::Tensor();
    peer.want(tied, peer.want(tied, shard, true), true);
    peer.connect();
    peer.update(1);
    const Report report = peer.update(kNudged);
    EXPECT_EQ(report.delta_buckets, report.buckets);
    EXPECT_TRUE(peer.holds(kNudged));
  }
}

TEST(DeltaOptions, ChecksumsAreNeeded) {
  Peer peer;
  peer.options.delta = true;
  peer.options.checksums = false;
  const LocalTensor only = local(tensor("a", DType::bfloat16));
  rank() == 0 ? peer.offer(only) : peer.want(only);
  EXPECT_THAT([&] { peer.connect(); }, throws<UsageError>("only checksums show"));
}

}  // namespace
}  // namespace weightcast::test
