// Qwen3.5's tensors. tests/cli compares the rollout's with checkpoints that transformers wrote.
#include "model/tiling.hpp"

namespace weightcast::samples {
namespace {

/// Layers 0 and 2 have gated delta nets.
std::string qwen3_5(std::string_view type, std::string_view language = "",
                    std::string_view top = "") {
  return text(R"({"model_type": ")", type, R"(", "text_config": {
      "vocab_size": 150, "hidden_size": 8, "intermediate_size": 24, "num_hidden_layers": 4,
      "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 2,
      "full_attention_interval": 2, "linear_num_key_heads": 4, "linear_num_value_heads": 8,
      "linear_key_head_dim": 3, "linear_value_head_dim": 2, "num_experts": 4,
      "moe_intermediate_size": 12, "shared_expert_intermediate_size": 4)",
              language, R"(},
    "vision_config": {"depth": 2, "hidden_size": 8, "intermediate_size": 12, "num_heads": 4,
      "patch_size": 2, "out_hidden_size": 8, "num_position_embeddings": 4})",
              top, '}');
}

Strings trainer_parts(int tp, int rank, std::string_view name, std::string_view start) {
  const Model model = Model::parse(qwen3_5("qwen3_5"));
  return parts(named(model.trainer_tensors({.tp = tp}, rank), name), start);
}

TEST(Qwen35, RanksTileTheModel) {
  for (const char* type : {"qwen3_5", "qwen3_5_moe"}) {
    const Model model = Model::parse(qwen3_5(type, R"(, "attention_bias": true)"));
    for (const int tp : {1, 2, 4}) {
      SCOPED_TRACE(text(type, " tp=", tp));
      for (auto copies : {expect_sound(model, TrainerSizes{.tp = tp, .pp = 2, .vpp = 2}),
                          expect_sound(model, RolloutSizes{.tp = tp, .pp = 3})}) {
        EXPECT_EQ(copies["model.language_model.layers.2.linear_attn.conv1d.weight"], 1);
        EXPECT_EQ(copies["model.language_model.layers.3.self_attn.q_proj.bias"], 1);
        EXPECT_EQ(copies["model.visual.blocks.1.attn.qkv.weight"], 1);
        EXPECT_EQ(copies["model.visual.merger.linear_fc2.bias"], tp);
      }
    }
  }
}

TEST(Qwen35, MegatronPutsAGroupsGatesAfterItsQueries) {
  EXPECT_THAT(
      trainer_parts(2, 1, "language_model.decoder.layers.1.self_attention.linear_qkv.weight",
                    "model.language_model.layers.1.self_attn."),
      testing::ElementsAre(
          "q_proj.weight[8:10, 0:8] at [0, 0]", "q_proj.weight[12:14, 0:8] at [2, 0]",
          "q_proj.weight[10:12, 0:8] at [4, 0]", "q_proj.weight[14:16, 0:8] at [6, 0]",
          "k_proj.weight[2:4, 0:8] at [8, 0]", "v_proj.weight[2:4, 0:8] at [10, 0]"));
}

TEST(Qwen35, MegatronFusesASliceOfEachInputOfTheDeltaNet) {
  EXPECT_THAT(
      trainer_parts(2, 1, "language_model.decoder.layers.0.self_attention.in_proj.weight",
                    "model.language_model.layers.0.linear_attn.in_proj_"),
      testing::ElementsAre("qkv.weight[6:12, 0:8] at [0, 0]", "qkv.weight[18:24, 0:8] at [6, 0]",
                           "qkv.weight[32:40, 0:8] at [12, 0]", "z.weight[8:16, 0:8] at [20, 0]",
                           "b.weight[4:8, 0:8] at [28, 0]", "a.weight[4:8, 0:8] at [32, 0]"));
}

TEST(Qwen35, MegatronInterleavesTheTowersQkvByHead) {
  EXPECT_THAT(trainer_parts(2, 1, "vision_model.decoder.layers.0.self_attention.linear_qkv.bias",
                            "model.visual.blocks.0.attn.qkv.bias"),
              testing::ElementsAre("[4:6] at [0]", "[12:14] at [2]", "[20:22] at [4]",
                                   "[6:8] at [6]", "[14:16] at [8]", "[22:24] at [10]"));
}

TEST(Qwen35, OnlyTheTopOfTheConfigTiesTheHead) {
  const char* tied = R"(, "tie_word_embeddings": true)";
  EXPECT_THAT(under(Model::parse(qwen3_5("qwen3_5", tied)).tensors(), "lm_head"),
              testing::SizeIs(1));
  const Model model = Model::parse(qwen3_5("qwen3_5", "", tied));
  EXPECT_THAT(under(model.tensors(), "lm_head"), testing::IsEmpty());
  EXPECT_THAT(
      parts(named(model.rollout_tensors({.pp = 2}, 1), "lm_head.weight")),
      testing::ElementsAre("model.language_model.embed_tokens.weight[0:150, 0:8] at [0, 0]"));
}

TEST(Qwen35, TheDtypeMayBeInTheTextConfig) {
  const char* half = R"(, "dtype": "float16")";
  EXPECT_EQ(Model::parse(qwen3_5("qwen3_5", half)).tensors()[0].dtype, DType::float16);
  EXPECT_EQ(Model::parse(qwen3_5("qwen3_5", half, R"(, "dtype": "float32")")).tensors()[0].dtype,
            DType::float32);
}

TEST(Qwen35, TheDraftModelIsLeftOutButTheTowerIsNeeded) {
  Model model = Model::parse(qwen3_5("qwen3_5_moe"));
  std::vector<TensorSpec> stored = model.tensors();
  stored.push_back({"mtp.fc.weight", DType::bfloat16, {8, 16}});
  model.adopt(stored);
  EXPECT_THAT(model.ignored(), testing::ElementsAre("mtp.fc.weight"));
  std::erase_if(stored, [](const TensorSpec& it) { return it.name.starts_with("model.visual."); });
  EXPECT_THAT([&] { model.adopt(stored); }, refuses<CheckpointError>({"Missing: model.visual."}));
}

TEST(Qwen35, AConfigThatAsksForOtherTensorsIsRefused) {
  for (const auto& it : std::vector<std::array<std::string, 3>>{
           {R"(, "layer_types": ["full_attention"])", "",
            "1 entries for text_config.num_hidden_layers (4)"},
           {R"(, "layer_types": ["mamba"])", "", "not \"mamba\""},
           {R"(, "linear_num_value_heads": 6)", "", "linear_num_key_heads (4) must divide"},
           {R"(, "layer_scale": true)", "", "layer_scale asks for"},
           {R"(, "qkv_bias": true)", "", "qkv_bias asks for"},
           {"", R"(, "text_config": {})", "text_config.vocab_size is missing"},
           {"", R"(, "text_config": null)", "text_config is missing or null"},
           {"", R"(, "vision_config": {"deepstack_visual_indexes": [8]})", "asks for mergers"},
           {"", R"(, "vision_config": {"depth": 16777216})", "over the limit of 256"},
           {"", R"(, "vision_config": {"num_heads": 7})", "num_heads (7) must divide"},
           {"", R"(, "architectures": ["Qwen3_5ForTokenClassification"])",
            "unknown architecture"}}) {
    EXPECT_THAT([&] { return Model::parse(qwen3_5("qwen3_5", it[0], it[1])); },
                refuses<ModelError>({it[2]}));
  }
}

TEST(Qwen35, TpMustDivideTheDeltaNetsKeyHeads) {
  const Model model = Model::parse(qwen3_5("qwen3_5", R"(, "linear_num_key_heads": 2)"));
  const auto refusal = refuses<ModelError>({"text_config.linear_num_key_heads (2)", "can be 1, 2"});
  EXPECT_THAT([&] { model.check(TrainerSizes{.tp = 4}); }, refusal);
  EXPECT_THAT([&] { model.check(RolloutSizes{.tp = 4}); }, refusal);
}

}  // namespace
}  // namespace weightcast::samples
