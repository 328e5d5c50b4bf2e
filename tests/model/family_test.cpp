#include "weightcast/family.hpp"

#include "manual_sample.hpp"
#include "model/tiling.hpp"

namespace weightcast::samples {
namespace {

using testing::ElementsAre;

Model of_block(const Block& block) {
  return Model::parse(config("mine"), Family{.name = "mine", .table = [&](const Config&) {
                                               return Table{{block}};
                                             }});
}

void expect_malformed(const Block& block, const Strings& words) {
  EXPECT_THAT([&] { return of_block(block); }, refuses<UsageError>(words));
}

TEST(Family, TheManualsSampleShardsOnBothSides) {
  const Model model = Model::parse(config("arcee"), arcee());
  EXPECT_EQ(model.family(), "arcee");
  expect_sound(model, TrainerSizes{.tp = 4, .pp = 2});
  expect_sound(model, RolloutSizes{.tp = 2, .pp = 3});
  EXPECT_THAT(under(model.rollout_tensors({.tp = 2}, 1), "model.layers.0.mlp."),
              ElementsAre("up_proj.weight [12, 8]", "down_proj.weight [8, 12]"));
}

TEST(Family, DefaultsFillOnlyAbsentFields) {
  Family family = arcee();
  family.defaults = R"({"tie_word_embeddings": true, "hidden_size": 99})";
  const Model model = Model::parse(config("arcee"), family);
  EXPECT_THAT(under(model.tensors(), "lm_head"), testing::IsEmpty());
  EXPECT_THAT(under(model.tensors(), "model.norm."), ElementsAre("weight [8]"));
}

TEST(Family, RowsMayBeFusedByColumnsOnOneSideOnly) {
  const Size units{2, "pairs"};
  const Model model = of_block({{{"a", {3, 4}, "ab", "", Split::columns, units},
                                 {"b", {3, 6}, "ab", "", Split::columns, units}}});
  expect_sound(model, TrainerSizes{.tp = 2});
  expect_sound(model, RolloutSizes{.tp = 2});
  EXPECT_THAT(under(model.trainer_tensors({.tp = 2}, 0), "decoder.layers.0."),
              ElementsAre("ab [3, 5]"));
  EXPECT_THAT(under(model.rollout_tensors({.tp = 2}, 0), "model.layers.0."),
              ElementsAre("a [3, 2]", "b [3, 3]"));
}

TEST(Family, AMalformedRowIsNamed) {
  expect_malformed({{{"a", {4}, ""}}}, {"row a", "Megatron"});
  expect_malformed({{{"a", {-4}, "m"}}}, {"row a", "negative"});
  expect_malformed({{{"a", {4}, "m"}, {"a", {4}, "n"}}}, {"two rows for a"});
  expect_malformed({{{"a", {4}, "m", "", Split::rows}}}, {"row a", "units"});
  expect_malformed({{{"a", {4}, "m", "", Split::rows, {3}}}}, {"row a", "units"});
  expect_malformed({{{"a", {4}, "m", "", Split::columns, {4}}}}, {"row a", "dimension 1"});
  expect_malformed({{{.name = "a", .shape = {4}, .megatron = "m", .tied_to = "b"}}},
                   {"row a", "tied to b"});
  EXPECT_THAT([] { return Model::parse(config("mine"), Family{.name = "mine", .table = nullptr}); },
              refuses<UsageError>({"mine has no table"}));
}

TEST(Family, SegmentsAndGatesMustFitTheirRow) {
  Row row{"a", {6}, "m", "", Split::rows, {2}};
  for (const auto& segments : std::vector<std::vector<std::int64_t>>{{2, 2}, {4, 4}, {6, 0}}) {
    row.segments = segments;
    expect_malformed({{row}}, {"row a", "add up"});
  }
  row.segments = {3, 3};
  expect_malformed({{row}}, {"row a", "units"});
  row.segments = {};
  row.gated = true;
  expect_malformed({{row}}, {"row a", "two equal halves"});
}

TEST(Family, RowsThatCannotBeFusedAreNamed) {
  expect_malformed({{{"a", {4, 2}, "m"}, {"b", {4, 3}, "m"}}}, {"row b", "fused with a"});
  expect_malformed({{{"a", {4}, "m"}, {"b", {4}, "m", "", Split::rows, {4}}}},
                   {"row b", "fused with a"});
  expect_malformed(
      {{{"q", {3}, "m", "", Split::rows, {3}}, {"k", {2}, "m", "", Split::kv_heads, {2}}}},
      {"row q", "2 key and value heads"});
}

TEST(Family, ExpertsNeedACountAndTheirNames) {
  expect_malformed({{{"e{}", {4}, "m{}", "v"}}}, {"row e{}", "Block::experts"});
  expect_malformed({.rows = {{"e{}", {4}, "m", "v"}}, .experts = {2}}, {"row e{}", "Megatron's"});
  expect_malformed({.rows = {{"e{}", {4}, "m{}"}}, .experts = {2}}, {"row e{}", "stack"});
}

}  // namespace
}  // namespace weightcast::samples
