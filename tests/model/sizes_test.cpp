#include <limits>

#include "model/samples.hpp"

namespace weightcast::samples {
namespace {

constexpr int kHuge = std::numeric_limits<int>::max();

void expect_trainer_refused(const Model& model, const TrainerSizes& sizes, const Strings& words) {
  EXPECT_THAT([&] { model.check(sizes); }, refuses<ModelError>(words));
  EXPECT_THAT([&] { return model.trainer_tensors(sizes, 0); }, refuses<ModelError>(words));
}

void expect_rollout_refused(const Model& model, const RolloutSizes& sizes, const Strings& words) {
  EXPECT_THAT([&] { model.check(sizes); }, refuses<ModelError>(words));
  EXPECT_THAT([&] { return model.rollout_tensors(sizes, 0); }, refuses<ModelError>(words));
}

void expect_both_refuse_tp(const Model& model, int tp, const Strings& words) {
  expect_trainer_refused(model, {.tp = tp}, words);
  expect_rollout_refused(model, {.tp = tp}, words);
}

TEST(Sizes, MustBePositiveAndSane) {
  const Model model = small("mixtral");
  for (const int value : {0, -1, kHuge}) {
    using T = TrainerSizes;
    for (const auto& [name, field] : {std::pair{"tp", &T::tp},
                                      {"pp", &T::pp},
                                      {"vpp", &T::vpp},
                                      {"dp", &T::dp},
                                      {"ep", &T::ep},
                                      {"etp", &T::etp}}) {
      TrainerSizes sizes;
      sizes.*field = value;
      expect_trainer_refused(model, sizes, {"trainer", text(" ", name, "=", value)});
    }
    using R = RolloutSizes;
    for (const auto& [name, field] : {std::pair{"tp", &R::tp},
                                      {"pp", &R::pp},
                                      {"dp", &R::dp},
                                      {"ep", &R::ep},
                                      {"replicas", &R::replicas}}) {
      RolloutSizes sizes;
      sizes.*field = value;
      expect_rollout_refused(model, sizes, {"rollout", text(" ", name, "=", value)});
    }
  }
  expect_trainer_refused(model, {.tp = 65536, .dp = 65536}, {"tp=65536 * dp=65536", "limit"});
}

TEST(Sizes, TpMustDivideTheHeadsAndTheMessageSaysWhatWould) {
  expect_both_refuse_tp(
      small("llama"), 3,
      {"tp=3 does not divide num_attention_heads (4) in config.json; tp can be 1, 2, 4"});
  expect_both_refuse_tp(small("deepseek_v3"), 8, {"tp=8", "num_attention_heads (4)"});
}

TEST(Sizes, TpAndKeyHeadsMustDivideOneWayOrTheOther) {
  expect_both_refuse_tp(small("llama", R"("num_attention_heads": 6)"), 3,
                        {"tp=3 is neither a divisor nor a multiple of num_key_value_heads (2)"});
}

TEST(Sizes, TpMustDivideOnlyTheIntermediateSizesInUse) {
  const char* odd = R"("intermediate_size": 25)";
  expect_both_refuse_tp(small("qwen2", odd), 2, {"tp=2", "intermediate_size (25)"});
  EXPECT_NO_THROW(small("qwen3_moe", odd).check(TrainerSizes{.tp = 2}));
  EXPECT_NO_THROW(small("qwen3_moe", odd).check(RolloutSizes{.tp = 2}));
  expect_both_refuse_tp(small("deepseek_v3", R"("moe_intermediate_size": 7)"), 2,
                        {"moe_intermediate_size (7)"});
}

TEST(Sizes, OnlyMegatronNeedsTpToDivideTheRowsOfQkv) {
  const Model model = small("llama", R"("num_key_value_heads": 1, "head_dim": 3)");
  expect_trainer_refused(model, {.tp = 4}, {"tp=4", "head_dim (18)", "tp can be 1, 2"});
  EXPECT_NO_THROW(model.check(RolloutSizes{.tp = 4}));
}

TEST(Sizes, OnlyVllmNeedsTpToDivideThePaddedVocabulary) {
  const Model model =
      small("llama", R"("num_attention_heads": 3, "num_key_value_heads": 3, "vocab_size": 100)");
  expect_rollout_refused(model, {.tp = 3},
                         {"tp=3", "vocab_size (100) padded to a multiple of 64 (128)"});
  EXPECT_NO_THROW(model.check(TrainerSizes{.tp = 3}));
}

TEST(Sizes, StagesMustFitTheLayers) {
  const Model model = small("llama");
  expect_trainer_refused(model, {.pp = 5}, {"pp=5 is above num_hidden_layers (4)"});
  expect_trainer_refused(small("llama", R"("num_hidden_layers": 9)"), {.pp = 2, .vpp = 2},
                         {"vpp=2 does not divide num_hidden_layers (9)", "vpp can be 1, 3"});
  expect_trainer_refused(model, {.pp = 2, .vpp = 4},
                         {"vpp=4", "num_hidden_layers (4) / pp=2", "vpp can be 1, 2"});
  expect_trainer_refused(model, {.vpp = 2}, {"vpp=2", "pp=1"});
  expect_rollout_refused(model, {.pp = 5}, {"pp=5 is above num_hidden_layers (4)"});
}

TEST(Sizes, TheEndsOfAPipelineMustLeaveEqualShares) {
  const Model model = small("llama", R"("num_hidden_layers": 12)");
  expect_trainer_refused(
      model, {.pp = 4, .first_layers = 1, .last_layers = 2},
      {"pp=4,first_layers=1,last_layers=2 leaves 9 of num_hidden_layers (12)", "other 2 stages"});
  expect_trainer_refused(model, {.pp = 2, .first_layers = 5, .last_layers = 5}, {"leaves 2"});
  expect_trainer_refused(model, {.pp = 2, .last_layers = 12}, {"leaves 0"});
  expect_trainer_refused(model, {.pp = 2, .first_layers = 14}, {"leaves -2"});
  expect_trainer_refused(model, {.first_layers = 12}, {"only one stage"});
  for (const int value : {-1, kHuge}) {
    expect_trainer_refused(model, {.pp = 2, .last_layers = value}, {text("last_layers=", value)});
  }
  expect_trainer_refused(model, {.pp = 2, .vpp = 2, .first_layers = 3},
                         {"vpp=2 does not divide first_layers (3)", "vpp can be 1, 3"});
  expect_trainer_refused(model, {.pp = 3, .vpp = 2, .first_layers = 2},
                         {"vpp=2 does not divide the layers of each other stage (5)"});
}

TEST(Sizes, ADenseModelHasNoExpertsToShard) {
  const Model model = small("llama");
  expect_trainer_refused(model, {.tp = 2, .ep = 2}, {"ep=2", "has none", "use ep=1"});
  expect_trainer_refused(model, {.tp = 2, .etp = 2}, {"etp=2", "has none", "use etp=1"});
  expect_rollout_refused(model, {.tp = 2, .ep = 2}, {"ep=2", "has none"});
}

TEST(Sizes, TheTrainersExpertGridMustFit) {
  const Model model = small("qwen3_moe");
  expect_trainer_refused(model, {.dp = 4, .ep = 4},
                         {"ep=4", "num_local_experts (6)", "ep can be 1, 2, 3, 6"});
  expect_trainer_refused(model, {.dp = 5, .etp = 5}, {"etp=5", "moe_intermediate_size (12)"});
  expect_trainer_refused(model, {.tp = 2, .pp = 2, .ep = 2, .etp = 2},
                         {"etp=2 * ep=2", "tp=2 * dp=1", "multiple of 4"});
}

TEST(Sizes, AnEnginesExpertsAreCutOrSharedOut) {
  expect_rollout_refused(small("mixtral"), {.tp = 4, .ep = 2}, {"ep=2", "tp=4", "ep=1"});
  const Model odd = small("mixtral", R"("intermediate_size": 25)");
  expect_rollout_refused(odd, {.tp = 2}, {"tp=2", "intermediate_size (25)"});
  EXPECT_NO_THROW(odd.check(RolloutSizes{.tp = 2, .ep = 2}));
  EXPECT_NO_THROW(odd.check(TrainerSizes{.tp = 2}));
}

TEST(Sizes, MoreRanksThanExpertsNeedEveryExpertCut) {
  const char* few = R"("num_local_experts": 2)";
  const Strings words{"tp=4 is above num_local_experts (2)"};
  EXPECT_NO_THROW(small("mixtral", few).check(RolloutSizes{.tp = 4}));
  expect_rollout_refused(small("mixtral", few), {.tp = 4, .ep = 4}, words);
  expect_rollout_refused(small("qwen3_moe", few), {.tp = 4}, words);
}

TEST(Sizes, AnEnginesExpertsSpanItsDataParallelGroups) {
  const Model model = small("mixtral");
  EXPECT_NO_THROW(model.check(RolloutSizes{.ep = 6, .dp = 6}));  // more than the 4 heads
  expect_rollout_refused(model, {.tp = 2, .ep = 2, .dp = 2}, {"ep=2", "tp=2 * dp=2"});
  expect_rollout_refused(model, {.tp = 2, .ep = 8, .dp = 4},
                         {"tp * dp=8 is above num_local_experts (6)"});
  expect_rollout_refused(model, {.dp = 5}, {"tp * dp=5 does not divide intermediate_size (24)"});
  expect_rollout_refused(model, {.tp = 3, .ep = 6, .dp = 2}, {"tp=3", "num_attention_heads"});
  expect_rollout_refused(small("llama"), {.replicas = 3, .dp = 2}, {"dp=2", "use replicas=6"});
}

TEST(Sizes, ARankMustExist) {
  const Model model = small("llama");
  EXPECT_THAT([&] { return model.trainer_tensors({.tp = 2}, -1); },
              refuses<UsageError>({"rank -1", "0 to 1"}));
  const RolloutSizes sizes{.tp = 2, .replicas = 2};
  EXPECT_THAT([&] { return model.rollout_tensors(sizes, 2); },
              refuses<UsageError>({"rank 2", "0 to 1"}));
}

}  // namespace
}  // namespace weightcast::samples
