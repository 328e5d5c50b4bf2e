// What the planner refuses, and how it says so.
#include <gtest/gtest.h>

#include "base/throws.hpp"
#include "plan/boxes.hpp"
#include "plan/cluster.hpp"
#include "weightcast/error.hpp"

namespace weightcast::test {
namespace {

using plan::Manifest;
using plan::Side;
using plan::Write;

const TensorSpec kWeight{"w", DType::bfloat16, {16, 8}};
const TensorSpec kBias{"b", DType::float32, {8}};

plan::Plan plan_for(const Manifest& trainer, const Manifest& rollout,
                    const plan::Subset& subset = {}, const Options& options = {}) {
  plan::Roster roster({0, 1}, {0, 1});
  roster.add(Side::trainer, trainer, {0});
  roster.add(Side::rollout, rollout, {1});
  return make_plan(roster, options, subset);
}

Manifest offering(const std::vector<TensorSpec>& tensors) {
  Manifest manifest;
  for (const TensorSpec& tensor : tensors) {
    manifest.entries.push_back({tensor, Box::whole(tensor.shape)});
  }
  return manifest;
}

Manifest wanting_both(bool invertible = true) {
  Manifest manifest;
  want(manifest, {{kWeight, rows(kWeight)}, {kBias, rows(kBias)}}, false, invertible);
  return manifest;
}

TEST(Coverage, AGapIsNamedWithItsElements) {
  const Manifest trainer{{{kWeight, rows(kWeight, 0, 2)}, {kBias, rows(kBias)}}};
  EXPECT_THAT([&] { plan_for(trainer, wanting_both()); },
              throws<PlanError>("no trainer rank holds", "w[8:16, 0:8]", "rank 1"));
}

TEST(Coverage, AnUndeclaredCastIsRefused) {
  const TensorSpec wide{"w", DType::float32, kWeight.shape};
  EXPECT_THAT([&] { plan_for(offering({wide, kBias}), wanting_both()); },
              throws<PlanError>("w is float32 on rank 0 but bfloat16 on rank 1"));
}

TEST(Coverage, SizesWhoseSumWouldOverflowAreRefused) {
  for (const std::int64_t bytes : {std::int64_t{-1}, INT64_MAX, std::int64_t{1} << 61}) {
    Manifest rollout = wanting_both();
    rollout.parameters.front().open_bytes = bytes;
    EXPECT_THAT([&] { plan_for(offering({kWeight, kBias}), rollout); },
                throws<PlanError>("rank 1 gives fused.w a size of", "2^61"));
  }
  const std::vector<TensorSpec> huge(1 << 17, {"w", DType::float64, {std::int64_t{1} << 42}});
  EXPECT_THAT([&] { plan_for(offering(huge), {}); }, throws<PlanError>("rank 0 gives w", "2^61"));
}

TEST(Coverage, ShardsThatCrossInEveryDimensionAreRefusedBeforeTheyFillMemory) {
  const TensorSpec cube{"w", DType::uint8, {32, 32, 32, 32, 32, 32}};
  Manifest trainer;
  for (std::size_t dim = 0; dim < kMaxDims; ++dim) {
    for (int slab = 0; slab < 32; ++slab) {
      Box box = Box::whole(cube.shape);
      box.offset[dim] = slab;
      box.extent[dim] = 1;
      trainer.entries.push_back({cube, box});
    }
  }
  Manifest rollout;
  want(rollout, {{cube, rows(cube)}});
  EXPECT_THAT([&] { plan_for(trainer, rollout); },
              throws<PlanError>("193 shards of w", "fewer dimensions"));
}

TEST(Coverage, AShardOutsideItsTensorIsRefused) {
  for (const Box& box : {Box{{9, 0}, {8, 8}}, Box{{-1, 0}, {8, 8}}, Box{{0}, {8}},
                         Box{{INT64_MAX, 0}, {INT64_MAX, 8}}}) {
    EXPECT_THAT([&] { plan_for({{{kWeight, box}}}, wanting_both()); },
                throws<PlanError>("rank 0", "of w", "[16, 8]"));
  }
}

TEST(Coverage, ATensorThatNobodyWantsMustBeIgnored) {
  Manifest trainer = offering({kWeight, kBias, {"value_head", DType::float32, {4}}});
  EXPECT_THAT([&] { plan_for(trainer, wanting_both()); },
              throws<PlanError>("no engine wants", "value_head"));
  trainer.entries.back().exempt = true;
  EXPECT_EQ(plan_for(trainer, wanting_both()).pieces.size(), 2);
}

std::string refusal_of(const std::vector<std::string>& offered,
                       const std::vector<std::string>& wanted, const plan::Subset& subset = {}) {
  Manifest trainer;
  Manifest rollout{{}, {{"all"}}};
  for (const auto& [manifest, names] : {std::pair(&trainer, &offered), {&rollout, &wanted}}) {
    for (const std::string& name : *names) {
      manifest->entries.push_back({{name, DType::float32, {4}}, Box::whole({4})});
    }
  }
  try {
    plan_for(trainer, rollout, subset);
  } catch (const PlanError& error) {
    return error.what();
  }
  return "accepted";
}

TEST(Coverage, NoExemptionIsAdvisedWhereItWouldLeaveStaleWeights) {
  using testing::HasSubstr;
  const auto safely_says = [](const char* words) {
    return AllOf(HasSubstr(words), Not(HasSubstr("frozen")), Not(HasSubstr("ignore")));
  };
  EXPECT_THAT(refusal_of({"q.weight", "q.lora_A.weight"}, {"q.weight"}), safely_says("merge"));
  EXPECT_THAT(refusal_of({"module.a", "module.b"}, {"a", "b"}, {{"a"}}), safely_says("`module.`"));
  EXPECT_THAT(refusal_of({"a", "b"}, {"a", "c"}), safely_says("on both sides"));
  EXPECT_THAT(refusal_of({"a"}, {"a", "b"}), HasSubstr("never trains"));
  EXPECT_THAT(refusal_of({"a", "b"}, {"a"}), HasSubstr("do not compute with"));
  const Manifest half{{{kWeight, rows(kWeight, 0, 2)}, {kBias, rows(kBias)}}};
  EXPECT_THAT([&] { plan_for(half, wanting_both()); },
              testing::ThrowsMessage<PlanError>(safely_says("offsets")));
}

/// Rank 0 offers both tensors, and ranks 1 and 2 are in those engines.
void plan_for_two(const Manifest& first, const Manifest& second, int second_engine) {
  plan::Roster roster({0, 0, 0}, {0, 1, second_engine});
  roster.add(Side::trainer, offering({kWeight, kBias}), {0});
  roster.add(Side::rollout, first, {1});
  roster.add(Side::rollout, second, {2});
  std::ignore = make_plan(roster, {});
}

TEST(Coverage, EachEngineMustHaveAPlaceForEveryElement) {
  std::array<Manifest, 2> halves;
  for (const int half : {0, 1}) {
    want(halves[half], {{kWeight, rows(kWeight, half, 2)}, {kBias, rows(kBias)}});
  }
  EXPECT_NO_THROW(plan_for_two(halves[0], halves[1], 1));
  EXPECT_THAT([&] { plan_for_two(halves[0], halves[0], 1); },
              throws<PlanError>("no place for", "w[8:16, 0:8] (the engine of rank 1)"));
  EXPECT_THAT([&] { plan_for_two(halves[0], halves[1], 2); },
              throws<PlanError>("w[0:8, 0:8] (the engine of rank 2)", "`engine` number"));
}

TEST(Coverage, ATensorThatOneEngineOmitsMustBeFrozenThere) {
  Manifest second = wanting_both();
  second.entries.back().exempt = true;
  EXPECT_NO_THROW(plan_for_two(wanting_both(), second, 2));
  second.entries.pop_back();
  EXPECT_THAT([&] { plan_for_two(wanting_both(), second, 2); },
              throws<PlanError>("b[0:8] (the engine of rank 2)"));
}

TEST(Coverage, AFrozenPartNeedsNoSourceButAnInverse) {
  for (const bool invertible : {true, false}) {
    Manifest rollout = wanting_both(invertible);
    rollout.entries.back().exempt = true;
    const auto writes = [&] { return plan_for(offering({kWeight}), rollout).writes; };
    if (invertible) {
      EXPECT_EQ(writes(), std::vector{Write::all_but_frozen});
    } else {
      EXPECT_THAT(writes, throws<PlanError>("cannot be inverted", "fused.w"));
    }
  }
}

TEST(Coverage, ASubsetWritesOnlyWhatItNames) {
  const Manifest trainer = offering({kWeight, kBias});
  using Names = std::vector<std::string>;
  EXPECT_THAT([&] { plan_for(trainer, wanting_both(), Names{}); }, throws<PlanError>("no tensor"));
  EXPECT_EQ(plan_for(trainer, wanting_both(), Names{"b"}).writes, std::vector{Write::some});
  EXPECT_EQ(plan_for(trainer, wanting_both(), Names{"*"}).writes, std::vector{Write::whole});
  EXPECT_THAT([&] { plan_for(trainer, wanting_both(), Names{"b", "lora_*"}); },
              throws<PlanError>("no rank has", "lora_*"));
}

TEST(Coverage, SizesPastTheLimitsAreRefused) {
  const auto plan_one = [](const Shape& shape, std::int64_t bucket_bytes) {
    const TensorSpec huge{"huge", DType::uint8, shape};
    const Manifest rollout{{{huge, rows(huge)}}, {{"huge"}}};
    plan_for(offering({huge}), rollout, {}, {.bucket_bytes = bucket_bytes});
  };
  EXPECT_THAT([&] { plan_one({1 << 30, 1 << 30, 1 << 30}, 8); }, throws<PlanError>("2^42"));
  EXPECT_THAT([&] { plan_one({1 << 30}, 8); }, throws<PlanError>("raise the bucket size"));
  EXPECT_THAT([&] { plan_one({8}, 7); }, throws<UsageError>("bucket size is 7"));
}

TEST(Tiling, PartsAndPaddingMustCoverALocalTensorOnce) {
  LocalTensor local{{"stack", DType::bfloat16, {2, 16, 8}}, {{kWeight, rows(kWeight), {0, 0, 0}}}};
  EXPECT_THAT([&] { plan::check_tiling(local); }, throws<UsageError>("stack[1:2, 0:16, 0:8]"));
  local.padding = {{{1, 0, 0}, {1, 16, 8}}};
  EXPECT_NO_THROW(plan::check_tiling(local));
  local.parts.push_back({kBias, rows(kBias), {1, 3, 0}});
  EXPECT_THAT([&] { plan::check_tiling(local); }, throws<UsageError>("both padding and b"));
  local.parts.back().at = {1, 3, 1};
  EXPECT_THAT([&] { plan::check_tiling(local); }, throws<UsageError>("cannot lie at [1, 3, 1]"));
}

}  // namespace
}  // namespace weightcast::test
