#include "model/tiling.hpp"

namespace weightcast::samples {
namespace {

using testing::ElementsAre;
using testing::IsEmpty;

constexpr const char* kAttention = "model.layers.0.self_attn.";
constexpr const char* kMegatronQkv = "decoder.layers.0.self_attention.linear_qkv.";
constexpr const char* kTied = R"("tie_word_embeddings": true)";

std::vector<Model> dense_models() {
  return {small("llama"),
          small("llama", R"("attention_bias": true, "mlp_bias": true, "head_dim": 6)"),
          small("qwen2", R"("num_key_value_heads": 1, "tie_word_embeddings": true)"),
          small("qwen3", R"("num_key_value_heads": 4, "vocab_size": 20)")};
}

std::vector<Model> expert_models() {
  return {small("qwen3_moe"), small("qwen3_moe", R"("decoder_sparse_step": 2)"),
          small("mixtral", kTied), small("deepseek_v3", R"("attention_bias": true)"),
          small("deepseek_v3", R"("q_lora_rank": null, "n_shared_experts": 0)")};
}

std::vector<Model> all_models() {
  std::vector<Model> models = dense_models();
  std::ranges::copy(expert_models(), std::back_inserter(models));
  return models;
}

TEST(Trainer, RanksTileEveryFamily) {
  for (const Model& model : all_models()) {
    for (const int tp : {1, 2, 4}) {
      for (const auto& [pp, vpp] : {std::pair{1, 1}, {2, 1}, {2, 2}, {3, 1}, {4, 1}}) {
        SCOPED_TRACE(text(model.family(), " tp=", tp, " pp=", pp, " vpp=", vpp));
        auto copies = expect_sound(model, TrainerSizes{.tp = tp, .pp = pp, .vpp = vpp, .dp = 2});
        EXPECT_EQ(copies["model.layers.3.self_attn.o_proj.weight"], 2);
        EXPECT_EQ(copies["model.norm.weight"], 2 * tp);
      }
    }
  }
}

TEST(Trainer, RanksTileEveryGridOfExperts) {
  for (const Model& model : expert_models()) {
    const std::string expert = model.family() == "mixtral"
                                   ? "model.layers.3.block_sparse_moe.experts.5.w3.weight"
                                   : "model.layers.3.mlp.experts.5.up_proj.weight";
    for (const int tp : {1, 2, 4}) {
      for (const auto& [ep, etp] : {std::pair{2, 1}, {1, 3}, {3, 4}, {6, 2}, {2, 3}}) {
        SCOPED_TRACE(text(model.family(), " tp=", tp, " ep=", ep, " etp=", etp));
        const TrainerSizes sizes{.tp = tp, .pp = 2, .dp = 12 / tp, .ep = ep, .etp = etp};
        EXPECT_EQ(expect_sound(model, sizes)[expert], 12 / (ep * etp));
      }
    }
  }
}

TEST(Rollout, RanksTileEveryFamily) {
  for (const int tp : {1, 2, 4}) {
    for (const int pp : {1, 2, 3, 4}) {
      for (const Model& model : all_models()) {
        SCOPED_TRACE(text(model.family(), " tp=", tp, " pp=", pp));
        auto copies = expect_sound(model, RolloutSizes{.tp = tp, .pp = pp});
        EXPECT_EQ(copies["model.layers.3.self_attn.o_proj.weight"], 1);
        EXPECT_EQ(copies["model.norm.weight"], tp);
      }
      for (const Model& model : expert_models()) {
        SCOPED_TRACE(text(model.family(), " tp=ep=", tp, " pp=", pp));
        expect_sound(model, RolloutSizes{.tp = tp, .pp = pp, .ep = tp});
      }
    }
  }
}

TEST(Rollout, DataParallelGroupsRepeatAttentionAndShareTheExperts) {
  const Model model = small("deepseek_v3");
  const std::string layer = "model.layers.3.";
  for (const int ep : {1, 6}) {
    auto copies = expect_sound(model, RolloutSizes{.tp = 2, .pp = 2, .ep = ep, .dp = 3});
    EXPECT_EQ(copies[layer + "self_attn.o_proj.weight"], 3);
    EXPECT_EQ(copies[layer + "mlp.experts.5.up_proj.weight"], 1);
    EXPECT_EQ(copies[layer + "mlp.shared_experts.up_proj.weight"], ep > 1 ? 6 : 3);
    EXPECT_EQ(copies["model.layers.0.mlp.up_proj.weight"], 3);
  }
  // Rank 7 is in group 1, on its stage 1, with t = 1.
  const auto held = model.rollout_tensors({.tp = 2, .pp = 2, .ep = 6, .dp = 3}, 7);
  EXPECT_THAT(parts(named(held, layer + "mlp.experts.w2_weight"), layer),
              ElementsAre("mlp.experts.3.down_proj.weight[0:8, 0:12] at [0, 0, 0]"));
}

TEST(Trainer, QkvIsInterleavedByGroup) {
  const auto held = small("qwen2").trainer_tensors({}, 0);
  EXPECT_THAT(parts(named(held, text(kMegatronQkv, "bias")), kAttention),
              ElementsAre("q_proj.bias[0:4] at [0]", "k_proj.bias[0:2] at [4]",
                          "v_proj.bias[0:2] at [6]", "q_proj.bias[4:8] at [8]",
                          "k_proj.bias[2:4] at [12]", "v_proj.bias[2:4] at [14]"));
}

TEST(Trainer, MoreRanksThanGroupsCutThroughHeads) {
  const Model model = small("llama", R"("num_key_value_heads": 1)");
  const auto qkv = [&](int rank) {
    return parts(named(model.trainer_tensors({.tp = 4}, rank), text(kMegatronQkv, "weight")),
                 kAttention);
  };
  EXPECT_THAT(qkv(1), ElementsAre("q_proj.weight[3:6, 0:8] at [0, 0]"));
  EXPECT_THAT(qkv(2), ElementsAre("q_proj.weight[6:8, 0:8] at [0, 0]",
                                  "k_proj.weight[0:1, 0:8] at [2, 0]"));
  EXPECT_THAT(qkv(3), ElementsAre("k_proj.weight[1:2, 0:8] at [0, 0]",
                                  "v_proj.weight[0:2, 0:8] at [1, 0]"));
}

TEST(Rollout, MoreRanksThanKeyHeadsRepeatThem) {
  const Model model = small("qwen2");
  const auto qkv = [&](int rank) {
    return parts(named(model.rollout_tensors({.tp = 4}, rank), text(kAttention, "qkv_proj.bias")),
                 kAttention);
  };
  EXPECT_THAT(qkv(1), ElementsAre("q_proj.bias[2:4] at [0]", "k_proj.bias[0:2] at [2]",
                                  "v_proj.bias[0:2] at [4]"));
  EXPECT_THAT(qkv(2), ElementsAre("q_proj.bias[4:6] at [0]", "k_proj.bias[2:4] at [2]",
                                  "v_proj.bias[2:4] at [4]"));
}

TEST(BothSides, HoldASliceOfGateThenOfUpAndTheWholeDownBias) {
  const Model model = small("llama", R"("mlp_bias": true)");
  const auto trainer = model.trainer_tensors({.tp = 2}, 1);
  const auto rollout = model.rollout_tensors({.tp = 2}, 1);
  const auto expect = [&](const char* megatron, const char* vllm, const Strings& expected) {
    const std::string mlp = "model.layers.0.mlp.";
    EXPECT_EQ(parts(named(trainer, text("decoder.layers.0.mlp.", megatron)), mlp), expected);
    EXPECT_EQ(parts(named(rollout, mlp + vllm), mlp), expected);
  };
  expect("linear_fc1.weight", "gate_up_proj.weight",
         {"gate_proj.weight[12:24, 0:8] at [0, 0]", "up_proj.weight[12:24, 0:8] at [12, 0]"});
  expect("linear_fc2.weight", "down_proj.weight", {"down_proj.weight[0:8, 12:24] at [0, 0]"});
  expect("linear_fc2.bias", "down_proj.bias", {"down_proj.bias[0:8] at [0]"});
}

TEST(BothSides, PadTheVocabularyInTheirOwnWay) {
  const Model model = small("qwen2", R"("vocab_size": 151936)");
  const auto trainer = named(model.trainer_tensors({.tp = 4}, 3), "output_layer.weight");
  EXPECT_EQ(trainer.spec.shape, Shape({38016, 8}));
  EXPECT_THAT(parts(trainer), ElementsAre("lm_head.weight[114048:151936, 0:8] at [0, 0]"));
  EXPECT_THAT(trainer.padding, ElementsAre(Box{{37888, 0}, {128, 8}}));
  const auto rollout = named(model.rollout_tensors({.tp = 4}, 3), "lm_head.weight");
  EXPECT_EQ(rollout.spec.shape, Shape({37984, 8}));
  EXPECT_THAT(rollout.padding, IsEmpty());
}

TEST(BothSides, ASmallVocabularyLeavesARankOnlyPadding) {
  const Model model = small("llama", R"("vocab_size": 20)");
  for (const LocalTensor& head : {named(model.trainer_tensors({.tp = 2}, 1), "output_layer.weight"),
                                  named(model.rollout_tensors({.tp = 2}, 1), "lm_head.weight")}) {
    EXPECT_THAT(head.parts, IsEmpty());
    EXPECT_THAT(head.padding, ElementsAre(Box::whole(head.spec.shape)));
  }
}

TEST(BothSides, HoldATiedHeadOnlyApartFromTheEmbedding) {
  const Model model = small("llama", kTied);
  EXPECT_THAT(under(model.trainer_tensors({}, 0), "output_layer"), IsEmpty());
  EXPECT_THAT(under(model.rollout_tensors({}, 0), "lm_head"), IsEmpty());
  const auto embedding = ElementsAre("model.embed_tokens.weight[0:150, 0:8] at [0, 0]");
  EXPECT_THAT(parts(named(model.trainer_tensors({.pp = 2}, 1), "output_layer.weight")), embedding);
  EXPECT_THAT(parts(named(model.rollout_tensors({.pp = 2}, 1), "lm_head.weight")), embedding);
}

TEST(Trainer, VirtualChunksAreDealtToTheStagesInTurn) {
  const Model model = small("llama", R"("num_hidden_layers": 12)");
  const TrainerSizes sizes{.tp = 2, .pp = 3, .vpp = 2, .dp = 2};
  const auto source = [&](int rank, const char* name) {
    return named(model.trainer_tensors(sizes, rank), name).parts.at(0).tensor.name;
  };
  EXPECT_EQ(source(3, "model0.embedding.word_embeddings.weight"), "model.embed_tokens.weight");
  EXPECT_EQ(source(4, "model0.decoder.layers.1.mlp.linear_fc2.weight"),
            "model.layers.3.mlp.down_proj.weight");
  EXPECT_EQ(source(7, "model1.decoder.layers.0.mlp.linear_fc2.weight"),
            "model.layers.8.mlp.down_proj.weight");
  EXPECT_EQ(source(8, "model1.decoder.final_layernorm.weight"), "model.norm.weight");
}

/// The layers of each stage, in the order in which it holds them.
std::vector<std::vector<int>> layers_by_stage(int layers, const TrainerSizes& sizes) {
  const Model model = small("llama", text(R"("num_hidden_layers": )", layers));
  std::vector<std::vector<int>> held(sizes.pp);
  for (int stage = 0; stage < sizes.pp; ++stage) {
    for (const LocalTensor& local : model.trainer_tensors(sizes, stage)) {
      if (local.spec.name.ends_with("linear_fc2.weight")) {
        const std::string& name = local.parts.at(0).tensor.name;
        held[stage].push_back(std::stoi(name.substr(std::string_view("model.layers.").size())));
      }
    }
  }
  return held;
}

TEST(Trainer, TheEndsOfAnUnevenPipelineGoShort) {
  using Layers = std::vector<int>;
  const auto deepseek = layers_by_stage(61, {.pp = 16});
  EXPECT_EQ(deepseek, layers_by_stage(61, {.pp = 16, .first_layers = 3, .last_layers = 2}));
  EXPECT_THAT(deepseek[1], ElementsAre(3, 4, 5, 6));
  EXPECT_THAT(deepseek[15], ElementsAre(59, 60));
  EXPECT_THAT(layers_by_stage(3, {.pp = 2}), ElementsAre(Layers{0, 1}, Layers{2}));
  EXPECT_THAT(layers_by_stage(8, {.pp = 3, .vpp = 2}),
              ElementsAre(Layers{0, 4}, Layers{1, 2, 5, 6}, Layers{3, 7}));
  // Two layers in each middle stage would leave the last with none.
  EXPECT_THAT(layers_by_stage(5, {.pp = 4}),
              ElementsAre(Layers{0, 1}, Layers{2}, Layers{3}, Layers{4}));
}

TEST(Trainer, GivenEndsAreCutIntoChunksLikeTheOtherStages) {
  using Layers = std::vector<int>;
  EXPECT_THAT(layers_by_stage(10, {.pp = 3, .vpp = 2, .first_layers = 2}),
              ElementsAre(Layers{0, 5}, Layers{1, 2, 6, 7}, Layers{3, 4, 8, 9}));
  EXPECT_THAT(layers_by_stage(5, {.pp = 3, .last_layers = 3}),
              ElementsAre(Layers{0}, Layers{1}, Layers{2, 3, 4}));
  EXPECT_THAT(layers_by_stage(3, {.pp = 2, .first_layers = 1, .last_layers = 2}),
              ElementsAre(Layers{0}, Layers{1, 2}));
}

TEST(Rollout, LeftOverLayersGoBackwardsFromTheSecondLastStage) {
  const auto stages = [](int layers, int pp) {
    const Model model = small("llama", text(R"("num_hidden_layers": )", layers));
    std::vector<std::size_t> counts(pp);
    for (int stage = 0; stage < pp; ++stage) {
      counts[stage] = under(model.rollout_tensors({.pp = pp}, stage), "model.layers.").size() / 6;
    }
    return counts;
  };
  EXPECT_THAT(stages(61, 4), ElementsAre(15, 15, 16, 15));
  EXPECT_THAT(stages(10, 4), ElementsAre(2, 3, 3, 2));
  EXPECT_THAT(stages(5, 3), ElementsAre(2, 2, 1));
}

TEST(Trainer, ExpertsFollowTheirOwnGrid) {
  // Rank 9 is tp rank 1, but etp rank 0 of ep rank 1.
  const auto held = small("mixtral").trainer_tensors({.tp = 4, .dp = 3, .ep = 2, .etp = 3}, 9);
  EXPECT_THAT(parts(named(held, "decoder.layers.0.mlp.experts.linear_fc1.weight2"),
                    "model.layers.0.block_sparse_moe.experts."),
              ElementsAre("5.w1.weight[0:8, 0:8] at [0, 0]", "5.w3.weight[0:8, 0:8] at [8, 0]"));
  EXPECT_THAT(parts(named(held, "decoder.layers.0.self_attention.linear_proj.weight"), kAttention),
              ElementsAre("o_proj.weight[0:8, 2:4] at [0, 0]"));
}

TEST(Rollout, TensorParallelismCutsEveryExpert) {
  const std::string experts = "model.layers.0.block_sparse_moe.experts.";
  const auto held = small("mixtral", R"("num_local_experts": 2)").rollout_tensors({.tp = 2}, 1);
  EXPECT_THAT(
      parts(named(held, experts + "w13_weight"), experts),
      ElementsAre("0.w1.weight[12:24, 0:8] at [0, 0, 0]", "0.w3.weight[12:24, 0:8] at [0, 12, 0]",
                  "1.w1.weight[12:24, 0:8] at [1, 0, 0]", "1.w3.weight[12:24, 0:8] at [1, 12, 0]"));
  EXPECT_THAT(
      parts(named(held, experts + "w2_weight"), experts),
      ElementsAre("0.w2.weight[0:8, 12:24] at [0, 0, 0]", "1.w2.weight[0:8, 12:24] at [1, 0, 0]"));
}

TEST(Rollout, LeftOverExpertsGoToTheFirstRanks) {
  const Model model = small("qwen3_moe");
  const auto w2 = [&](int rank) {
    const std::string experts = "model.layers.0.mlp.experts.";
    return parts(named(model.rollout_tensors({.tp = 4, .ep = 4}, rank), experts + "w2_weight"),
                 experts);
  };
  EXPECT_THAT(w2(1), ElementsAre("2.down_proj.weight[0:8, 0:12] at [0, 0, 0]",
                                 "3.down_proj.weight[0:8, 0:12] at [1, 0, 0]"));
  EXPECT_THAT(w2(2), ElementsAre("4.down_proj.weight[0:8, 0:12] at [0, 0, 0]"));
}

TEST(Trainer, HoldsLayersUnderMegatronsNames) {
  EXPECT_THAT(
      under(small("qwen3").trainer_tensors({.tp = 2}, 0), "decoder.layers.1."),
      ElementsAre("self_attention.linear_qkv.layer_norm_weight [8]",
                  "self_attention.linear_qkv.weight [8, 8]",
                  "self_attention.q_layernorm.weight [2]", "self_attention.k_layernorm.weight [2]",
                  "self_attention.linear_proj.weight [8, 4]",
                  "mlp.linear_fc1.layer_norm_weight [8]", "mlp.linear_fc1.weight [24, 8]",
                  "mlp.linear_fc2.weight [8, 12]"));
  EXPECT_EQ(
      under(small("deepseek_v3").trainer_tensors({.tp = 2, .dp = 3, .ep = 6}, 0),
            "decoder.layers.1."),
      Strings({"input_layernorm.weight [8]", "self_attention.linear_q_down_proj.weight [5, 8]",
               "self_attention.linear_q_up_proj.layer_norm_weight [5]",
               "self_attention.linear_q_up_proj.weight [10, 5]",
               "self_attention.linear_kv_down_proj.weight [9, 8]",
               "self_attention.linear_kv_up_proj.layer_norm_weight [7]",
               "self_attention.linear_kv_up_proj.weight [14, 7]",
               "self_attention.linear_proj.weight [8, 8]", "pre_mlp_layernorm.weight [8]",
               "mlp.router.weight [6, 8]", "mlp.router.expert_bias [6]",
               "mlp.experts.linear_fc1.weight0 [24, 8]", "mlp.experts.linear_fc2.weight0 [8, 12]",
               "mlp.shared_experts.linear_fc1.weight [12, 8]",
               "mlp.shared_experts.linear_fc2.weight [8, 6]"}));
}

TEST(Rollout, HoldsLayersUnderVllmsNames) {
  EXPECT_EQ(under(small("deepseek_v3").rollout_tensors({.tp = 2, .ep = 2}, 0), "model.layers.1."),
            Strings({"input_layernorm.weight [8]", "self_attn.fused_qkv_a_proj.weight [14, 8]",
                     "self_attn.q_a_layernorm.weight [5]", "self_attn.q_b_proj.weight [10, 5]",
                     "self_attn.kv_a_layernorm.weight [7]", "self_attn.kv_b_proj.weight [14, 7]",
                     "self_attn.o_proj.weight [8, 8]", "post_attention_layernorm.weight [8]",
                     "mlp.gate.weight [6, 8]", "mlp.gate.e_score_correction_bias [6]",
                     "mlp.experts.w13_weight [3, 24, 8]", "mlp.experts.w2_weight [3, 8, 12]",
                     "mlp.shared_experts.gate_up_proj.weight [12, 8]",
                     "mlp.shared_experts.down_proj.weight [8, 6]"}));
}

TEST(Rollout, FusesTheLatentProjectionsOnlyWithAQueryRank) {
  EXPECT_THAT(parts(named(small("deepseek_v3").rollout_tensors({.tp = 2}, 1),
                          text(kAttention, "fused_qkv_a_proj.weight")),
                    kAttention),
              ElementsAre("q_a_proj.weight[0:5, 0:8] at [0, 0]",
                          "kv_a_proj_with_mqa.weight[0:9, 0:8] at [5, 0]"));
  EXPECT_THAT(
      under(small("deepseek_v3", R"("q_lora_rank": null)").rollout_tensors({.tp = 2}, 1),
            kAttention),
      ElementsAre("q_proj.weight [10, 8]", "kv_a_proj_with_mqa.weight [9, 8]",
                  "kv_a_layernorm.weight [7]", "kv_b_proj.weight [14, 7]", "o_proj.weight [8, 8]"));
}

TEST(Rollout, SaysWhichRowsOfALatentHeadAreKeysAndValues) {
  const LatentHead head = named(small("deepseek_v3").rollout_tensors({.tp = 2}, 1),
                                text(kAttention, "kv_b_proj.weight"))
                              .head;
  EXPECT_EQ(head.key_rows, 3);
  EXPECT_EQ(head.value_rows, 4);
}

TEST(BothSides, GiveEachTensorItsRole) {
  const Model model = small("deepseek_v3", R"("attention_bias": true)");
  const auto held = model.rollout_tensors({}, 0);
  const auto role = [&](const char* name) {
    return named(held, text("model.layers.1.", name)).role;
  };
  EXPECT_EQ(role("self_attn.fused_qkv_a_proj.weight"), Role::projection);
  EXPECT_EQ(role("mlp.shared_experts.down_proj.weight"), Role::projection);
  EXPECT_EQ(role("self_attn.kv_b_proj.weight"), Role::latent_up);
  EXPECT_EQ(role("mlp.experts.w13_weight"), Role::experts_gate_up);
  EXPECT_EQ(role("mlp.experts.w2_weight"), Role::experts_down);
  EXPECT_EQ(role("self_attn.o_proj.bias"), Role::other);
  EXPECT_EQ(role("mlp.gate.weight"), Role::other);
  EXPECT_EQ(named(held, "lm_head.weight").role, Role::other);
  EXPECT_EQ(
      named(model.trainer_tensors({}, 0), "decoder.layers.1.mlp.experts.linear_fc1.weight0").role,
      Role::projection);
}

}  // namespace
}  // namespace weightcast::samples
