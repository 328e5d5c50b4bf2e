// Trainers that quantise before the wire. Ranks 0 and 1 train, and each other rank is an engine.
// The oracle is a cold load, which quantises the engine's whole canonical tensor.
#include <gtest/gtest.h>

#include <atomic>
#include <cmath>
#include <limits>

#include "base/throws.hpp"
#include "plan/dice.hpp"
#include "update/parameters.hpp"
#include "update/peer.hpp"
#include "weightcast/derived.hpp"
#include "weightcast/layouts.hpp"

namespace weightcast::test {
namespace {

bool trains() { return rank() < 2; }

/// What lies before `cut` along `dim`, or else the rest.
Box side_of(const TensorSpec& tensor, int dim, std::int64_t cut, bool before) {
  Box box = Box::whole(tensor.shape);
  box.offset[dim] = before ? 0 : cut;
  box.extent[dim] = before ? cut : tensor.shape[dim] - cut;
  return box;
}

class Job {
 public:
  /// The two trainer ranks share the tensor.
  void offer(const TensorSpec& tensor, int dim, std::int64_t cut) {
    if (trains()) {
      peer.offer(local(tensor, side_of(tensor, dim, cut, rank() == 0)), {}, on_gpu);
      peer.trainer->ignore = {"*"};
    }
  }

  void want(LocalTensor tensor, const char* names, Role role = Role::projection) {
    tensor.role = role;
    if (!trains()) {
      (peer.rollout ? *peer.rollout : peer.rollout.emplace())
          .parameters.push_back(placed(poisoned_parameter({tensor}, layout_rule(names)({tensor}))));
    }
  }

  [[nodiscard]] Parameter placed(Parameter parameter) const {
    for (at::Tensor& tensor : parameter.runtime) {
      tensor = on_gpu ? to_device(tensor) : tensor;
    }
    return parameter;
  }

  Report update(Version version) {
    const Report report = peer.update(version);
    expect_to_hold(version);
    return report;
  }

  void expect_to_hold(Version version) const {
    for (const Parameter& parameter : peer.rollout.value_or(Rollout()).parameters) {
      EXPECT_TRUE(equals_cold_load(parameter, [&](const Part&) { return version; }));
    }
  }

  Peer peer;
  bool on_gpu = false;  ///< whether the next tensors are on this run's device
};

const TensorSpec kWeight{"w", DType::bfloat16, {256, 512}};
constexpr std::int64_t kElements = std::int64_t{256} * 512;

TEST(Quantised, TheWireCarriesCodesAndScalesUnlessAShardCutsABlock) {
  struct Case {
    const char* layout;
    int dim;
    int cut;
    std::int64_t bytes;
  };
  for (const Case& it :
       {Case{"fp8-block", 0, 128, kElements + 32}, Case{"fp8-block,ue8m0", 1, 384, kElements + 32},
        Case{"fp8-channel", 0, 100, kElements + 1024}, Case{"int4", 1, 32, kElements * 9 / 16},
        Case{"fp8-block", 0, 100, 2 * kElements}, Case{"fp8-channel", 1, 128, 2 * kElements},
        Case{"int4", 1, 40, 2 * kElements}, Case{"fp8-tensor", 0, 128, 2 * kElements}}) {
    SCOPED_TRACE(text(it.layout, " cut at ", it.cut));
    std::atomic<std::int64_t> seen = 0;
    Job job;
    job.offer(kWeight, it.dim, it.cut);
    job.want(local(kWeight), it.layout);
    job.peer.options.share_rings = false;
    job.peer.tap->damages = [&](std::span<std::byte> bytes) { seen += std::ssize(bytes); };
    job.peer.connect();
    EXPECT_EQ(job.update(1).bytes_received_max, it.bytes);
    if (!trains() && job.peer.tap->transfers > 0) {
      EXPECT_NEAR(seen, it.bytes, 64);  // chunks are aligned
    }
  }
}

TEST(Quantised, ABlockMayLieInSeveralShardsOfOneRank) {
  for (const std::int64_t boundary : {128, 144}) {
    SCOPED_TRACE(text("the ranks meet at row ", boundary));
    Job job;
    job.on_gpu = true;
    std::int64_t row = 0;
    for (const std::int64_t rows : {48, 48, 32, 16, 64, 48}) {
      if (rank() == (row < boundary ? 0 : 1)) {
        LocalTensor held = local(kWeight, Box{{row, 0}, {rows, 512}});
        held.spec.dtype = rows == 48 ? DType::float32 : DType::bfloat16;
        job.peer.offer(held, {}, job.on_gpu);
        job.peer.trainer->ignore = {"*"};
      }
      row += rows;
    }
    job.want(local(kWeight), "fp8-block");
    if (rank() == 3) {
      job.want(local(kWeight, side_of(kWeight, 1, 128, true)), "plain");
    }
    job.peer.options.bucket_bytes = 20000;
    job.peer.connect();
    EXPECT_EQ(job.update(1).bytes_received_max,
              boundary == 128 ? kElements + 32 + (kWeight.bytes() / 4) : kWeight.bytes());
    job.update(2);
    EXPECT_NO_THROW(job.peer.check());
  }
}

TEST(Quantised, ACutBlockCostsOnlyItsOwnPartAndEngine) {
  const TensorSpec cut{"cut", kWeight.dtype, kWeight.shape};
  Job job;
  job.offer(kWeight, 0, 128);
  job.offer(cut, 0, 100);
  if (rank() == 2) {
    job.want(fused({{kWeight, Box::whole(kWeight.shape)}, {cut, Box::whole(cut.shape)}}),
             "fp8-block");
  } else {
    job.want(local(kWeight, side_of(kWeight, 0, 50, true)), "plain");
  }
  job.peer.connect();
  EXPECT_EQ(job.update(1).bytes_received_max, kElements + 32 + cut.bytes());
  EXPECT_NO_THROW(job.peer.check());
}

TEST(Quantised, ADerivedPartIsABoxOfTheWholeTensorQuantised) {
  const Quantisation int8{Quantisation::Format::int8, {1, Quantisation::Block::kAll}};
  const std::vector<TensorSpec> outputs = int8.outputs(kWeight);
  const Box columns = side_of(kWeight, 1, 256, rank() == 2);
  for (const int dim : {0, 1}) {
    Job job;
    job.on_gpu = true;
    job.offer(kWeight, dim, 100);
    const Parameter parameter = derived_parameter(
        job.placed(
            poisoned_parameter({local(outputs[0], columns), local(outputs[1])}, plain_layout())),
        {{outputs[0].name, {kWeight, int8, 0}}, {outputs[1].name, {kWeight, int8, 1}}});
    if (!trains()) {
      job.peer.rollout.emplace().parameters = {parameter};
    }
    job.peer.connect();
    EXPECT_EQ(job.peer.update(1).bytes_received_max,
              dim == 0 ? (kElements / 2) + outputs[1].bytes() : kWeight.bytes());
    const Tensors whole = quantise(int8, cold_load(local(kWeight), 1));
    EXPECT_TRUE(trains() || same_bytes(to_host(parameter.runtime[0]), narrowed(whole[0], columns)));
    EXPECT_TRUE(trains() || same_bytes(to_host(parameter.runtime[1]), whole[1]));
  }
}

TEST(Quantised, PaddingGetsItsScalesFromTheEngine) {
  LocalTensor padded = local(kWeight);
  padded.spec.shape[0] += 128;
  padded.padding = {{{256, 0}, {128, 512}}};
  Job job;
  job.offer(kWeight, 0, 128);
  job.want(padded, "fp8-block");
  job.peer.connect();
  EXPECT_EQ(job.update(1).bytes_received_max, kWeight.bytes());
}

/// Fused, ragged, stacked and cast weights. Every rank draws the same random numbers.
class Scenario : public Job {
 public:
  Scenario(int seed, bool uses_gpu)
      : dice_(seed), own_dice_((seed * 100) + rank()), uses_gpu_(uses_gpu) {
    peer.options.bucket_bytes = dice_.pick<int>({uses_gpu ? 9001 : 1001, 20000, 1 << 20});
    peer.options.max_open_bytes = dice_.pick<int>({0, 1 << 30});
    peer.options.mode = dice_.pick<Mode>({Mode::in_place, Mode::staged});
    peer.options.schedule = dice_.pick<Schedule>({Schedule::relay, Schedule::broadcast});
    peer.options.share_rings = dice_.one_in(2);
    peer.options.delta = dice_.one_in(3);

    const auto dtype = dice_.pick<DType>({DType::bfloat16, DType::float16, DType::float32});
    const TensorSpec q{"q", dtype, {256, 288}};
    const TensorSpec k{"k", dtype, {150, 288}};
    const TensorSpec down{"down", dtype, {3, 140, 160}};
    const LocalTensor gate_up = w13(2, 128, 160);
    for (const TensorSpec& tensor : {q, k, down}) {
      share(tensor);
    }
    for (const Part& part : gate_up.parts) {
      share(part.tensor);
    }

    const Box rows = side_of(q, 0, 128, own_dice_.one_in(2));
    take(fused({{q, rows}, {k, Box::whole(k.shape)}}), Role::projection);
    take(local(q, side_of(q, 1, 128, own_dice_.one_in(2))), Role::projection);
    take(local(down), Role::experts_down);
    take(gate_up, Role::experts_gate_up);
  }

 private:
  void share(const TensorSpec& tensor) {
    const int dim = dice_.between(0, std::ssize(tensor.shape) - 1);
    const std::int64_t cut =
        std::min<std::int64_t>(dice_.pick<int>({128, 128, 128, 1, 32}), tensor.shape[dim]);
    const bool replicated = dice_.one_in(3);
    if (!trains()) {
      return;
    }
    LocalTensor held = local(
        tensor, replicated ? Box::whole(tensor.shape) : side_of(tensor, dim, cut, rank() == 0));
    held.spec.dtype = own_dice_.one_in(3) ? DType::float32 : tensor.dtype;
    const at::Tensor memory = poisoned(held.spec.shape, held.spec.dtype);
    // The vectorised path declines a transposed view, so the ATen form runs too.
    const at::Tensor view = own_dice_.one_in(3) ? memory.mT().contiguous().mT() : memory;
    on_gpu = uses_gpu_ && !own_dice_.one_in(6);
    peer.offer(held, on_gpu ? to_device(view) : view, on_gpu);
    peer.trainer->ignore = {"*"};
  }

  void take(LocalTensor tensor, Role role) {
    if (own_dice_.one_in(4)) {
      tensor.spec.dtype = own_dice_.pick<DType>({DType::bfloat16, DType::float16, DType::float32});
    }
    // The test double has the kernel for 8-bit codes, and none of ATen's.
    const std::vector<const char*> others = uses_gpu_ ? std::vector{"int8", "mxfp8", "fp8-tensor"}
                                                      : std::vector{"int4", "int4,transposed"};
    std::vector names{"plain",
                      "fp8-block",
                      "fp8-block,ue8m0",
                      "fp8-channel",
                      "fp8-block,transposed",
                      "fp8-channel,transposed"};
    names.insert(names.end(), others.begin(), others.end());
    on_gpu = uses_gpu_;
    want(tensor, own_dice_.pick(names), role);
  }

  Dice dice_;
  Dice own_dice_;
  bool uses_gpu_;
};

TEST(Quantised, UpdatesEqualColdLoads) {
  for (int seed = 0; seed < (has_gpu() ? 24 : 16); ++seed) {
    SCOPED_TRACE(text("seed ", seed));
    Scenario scenario(seed, /*uses_gpu=*/seed >= 16);
    scenario.peer.connect();
    scenario.update(1);
    scenario.update(2);
    EXPECT_NO_THROW(scenario.peer.check());
  }
}

TEST(Quantised, AStreamIsQuantisedItemByItem) {
  const std::vector<TensorSpec> items{kWeight, {"x", DType::float32, {130, 200}}};
  Version version = 0;
  Job job;
  for (const TensorSpec& item : items) {
    job.want(local(item), "fp8-block");
  }
  const auto open = [&] {
    return [&, next = items.begin()]() mutable -> std::optional<Stream::Item> {
      if (next == items.end()) {
        return std::nullopt;
      }
      const TensorSpec& item = *next++;
      return Stream::Item(item.name, cold_load(local(item), version));
    };
  };
  if (trains()) {
    job.peer.trainer = {.stream = Stream{open, items}};
  }
  job.peer.options.max_open_bytes = 0;
  job.peer.options.bucket_bytes = 10000;
  job.peer.connect();
  for (version = 1; version < 3; ++version) {
    EXPECT_EQ(job.update(version).bytes_received_max, kElements + 32 + 26000 + 16);
    EXPECT_NO_THROW(job.peer.check());
  }
}

TEST(Quantised, ANanOrAnInfinityFailsEveryRankByPositionAndAStagedEngineServesOn) {
  for (const char* layout : {"fp8-block,ue8m0", "fp8-channel", "int4"}) {
    SCOPED_TRACE(layout);
    const bool nan = layout[0] == 'f';
    Job job;
    job.offer(kWeight, 0, 128);
    job.want(local(kWeight), layout);
    if (rank() == 1) {
      job.peer.trainer->non_finite = {"w"};  // or it would never reach the quantiser
      job.peer.trainer->source_ready = [&](Version version) {
        if (version == 2) {
          using Limits = std::numeric_limits<float>;
          job.peer.trainer->shards[0].view[5][300].fill_(nan ? Limits::quiet_NaN()
                                                             : -Limits::infinity());
        }
      };
    }
    job.peer.options.mode = Mode::staged;
    job.peer.options.bucket_bytes = 4096;
    job.peer.connect();
    job.update(1);
    EXPECT_THAT([&] { job.peer.update(2); },
                throws<HookError>("rank 1", "w[133, 300]", nan ? "NaN" : "infinite"));
    job.expect_to_hold(1);
    EXPECT_TRUE(trains() || job.peer.broadcaster->gate().try_enter());
    job.update(3);
  }
}

TEST(Quantised, AGpuReportsANanOrAnInfinityBeforeTheVoteOnEitherSide) {
  struct Case {
    const char* layout;
    int cut;  ///< a cut block is quantised by the engines
    const char* rank;
    float value;
  };
  const float nan = std::numeric_limits<float>::quiet_NaN();
  const float infinity = std::numeric_limits<float>::infinity();
  for (const Case& it :
       {Case{"fp8-block", 128, "rank 1", nan}, Case{"int8", 128, "rank 1", -infinity},
        Case{"fp8-block", 130, "rank 3", infinity}, Case{"fp8-tensor", 128, "rank 3", nan}}) {
    for (const Mode mode : {Mode::in_place, Mode::staged}) {
      SCOPED_TRACE(text(it.layout, " cut at ", it.cut));
      Job job;
      job.on_gpu = true;
      job.offer(kWeight, 0, it.cut);
      job.want(local(kWeight, side_of(kWeight, 0, 128, rank() == 2)), it.layout);
      if (rank() == 1) {
        job.peer.trainer->non_finite = {"w"};
        job.peer.trainer->source_ready = [&](Version version) {
          if (version == 2) {
            modify(job.peer.trainer->shards[0].view,
                   [&](const at::Tensor& view) { view[133 - it.cut][300].fill_(it.value); });
          }
        };
      }
      job.peer.options.mode = mode;
      job.peer.options.bucket_bytes = 20000;
      job.peer.connect();
      job.update(1);
      EXPECT_THAT(
          [&] { job.peer.update(2); },
          throws<HookError>(it.rank, "w[133, 300]", std::isnan(it.value) ? "NaN" : "infinite"));
      if (mode == Mode::staged) {
        job.expect_to_hold(1);
      }
      const bool is_torn = mode == Mode::in_place;
      EXPECT_TRUE(trains() || job.peer.broadcaster->gate().try_enter().has_value() != is_torn);
      job.update(3);
    }
  }
}

TEST(Quantised, ACheckSeesAChangeOnEitherSide) {
  Job job;
  job.offer(kWeight, 1, 256);
  job.want(local(kWeight), "fp8-block");
  job.peer.connect();
  job.update(1);
  if (rank() == 1) {
    job.peer.trainer->shards[0].view.mul_(2);  // the codes stay, and the scales do not
  }
  EXPECT_THAT([&] { job.peer.check(); }, throws<MismatchError>("differ from the trainer", "w ("));
  job.update(2);
  if (rank() == 3) {
    job.peer.rollout->parameters[0].runtime[1][1][2].add_(1);
  }
  EXPECT_THAT([&] { job.peer.check(); }, throws<MismatchError>("w (on rank 3)"));
}

}  // namespace
}  // namespace weightcast::test
