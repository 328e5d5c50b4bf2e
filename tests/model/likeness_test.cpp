// A family that is named for a model of another type, and quantisation that is declared elsewhere.
#include <unistd.h>

#include <filesystem>
#include <fstream>

#include "model/samples.hpp"
#include "weightcast/family.hpp"

namespace weightcast::samples {
namespace {

std::string dense(std::string_view type, std::string_view fields = R"("use_cache": true)") {
  return text(R"({"model_type": ")", type, R"(", "vocab_size": 150, "hidden_size": 8,
    "intermediate_size": 24, "num_hidden_layers": 4, "num_attention_heads": 4,
    "num_key_value_heads": 2, "head_dim": 2, )",
              fields, "}");
}

TEST(Likeness, AnOrdinaryRelativeHasTheFamilysTensors) {
  for (const char* type : {"mistral", "alpaca"}) {
    const Model model = Model::parse(dense(type, R"("architectures": ["AlpacaForCausalLM"],
      "rope_theta": 10000, "sliding_window": 4096, "bias": false, "scale_depth": 1.4,
      "num_experts": null, "layer_types": ["sliding_attention"], "hidden_act": "silu")"),
                                     "llama");
    EXPECT_TRUE(model.tensors() == small("llama").tensors()) << type;
  }
  EXPECT_TRUE(Model::parse(dense("mimo", R"("attention_bias": true)"), "qwen2").tensors() ==
              small("qwen2").tensors());
}

TEST(Likeness, OnlyARelativeThatComputesAsItsFamilyNeedsNoName) {
  EXPECT_EQ(Model::parse(dense("mistral")).family(), "llama");
  const Model kimi =
      Model::parse(config("kimi_k2", R"("architectures": ["DeepseekV3ForCausalLM"])"));
  EXPECT_TRUE(kimi.tensors() == small("deepseek_v3").tensors());
  EXPECT_THAT([] { return Model::parse(dense("gemma")); },
              refuses<ModelError>({"the tensors of llama", "--family"}));
}

TEST(Likeness, ARelativeKeepsItsOwnDefaults) {
  EXPECT_TRUE(Model::parse(dense("gemma"), "llama").tensors() ==
              small("llama", R"("tie_word_embeddings": true)").tensors());
}

TEST(Likeness, WhatTheConfigAsksForIsNeverDropped) {
  const std::vector<std::array<std::string, 3>> cases{
      {dense("qwen3"), "llama", "its family is qwen3"},
      {dense("mistral"), "qwen2", "its family is llama"},
      {dense("mistral", R"("num_local_experts": 8)"), "", "asks for experts"},
      {dense("mistral", R"("architectures": ["MistralModel"])"), "", "its head"},
      {dense("x", R"("architectures": ["Qwen2ForCausalLM"])"), "llama", "its family is qwen2"},
      {dense("llama", R"("qkv_bias": true)"), "", "other biases"},
      {dense("qwen2", R"("qk_norm": true)"), "", "query and key norms"},
      {dense("qwen3_moe", R"("shared_expert_intermediate_size": 8)"), "", "shared experts"},
      {dense("deepseek_v3", R"("index_topk": 8)"), "", "an attention indexer"},
      {dense("x", R"("expert_dtype": "fp4")"), "deepseek_v3", "expert_dtype"},
      {dense("olmo2"), "llama", "olmo2 has other tensors"},
      {dense("x", R"("num_local_experts": 8)"), "llama", "asks for experts"},
      {dense("x", R"("n_shared_experts": 1, "num_experts": 4)"), "mixtral", "shared experts"},
      {dense("x", R"("index_n_heads": 64)"), "deepseek_v3", "an attention indexer"},
      {dense("x", R"("topk_method": "greedy")"), "deepseek_v3", "topk_method"},
      {dense("mimo", R"("num_nextn_predict_layers": 1)"), "qwen2", "multi-token-prediction"},
      {dense("x", R"("use_qk_norm": true)"), "llama", "query and key norms"},
      {dense("x", R"("use_qk_norm": false)"), "qwen3", "does not follow use_qk_norm"},
      {dense("x", R"("mlp_bias": true)"), "qwen2", "asks for biases"},
      {dense("helium", R"("attention_bias": true)"), "llama", "attention_bias"},
      {dense("x", R"("add_swa_attention_sink_bias": true)"), "llama", "attention sinks"},
      {R"({"model_type": "x", "vision_config": {"depth": 2}})", "qwen3", "a vision tower"},
      {dense("x", R"("layer_types": ["linear_attention"])"), "llama", "layer_types"},
      {dense("x", R"("mlp_layer_types": ["dense", "sparse"])"), "llama", "mlp_layer_types"},
      {dense("x", R"("hidden_act": "relu2")"), "llama", "hidden_act"},
      {dense("x", R"("memory_slots": 16)"), "llama", "does not follow memory_slots"},
      {dense("x", R"("transformers_version": "4.40.0")"), "llama", "tie_word_embeddings"},
      {dense("llama", R"("architectures": ["LlamaForTokenClassification"])"), "llama", "its head"},
  };
  for (const auto& it : cases) {
    EXPECT_THAT([&] { return Model::parse(it[0], it[1]); }, refuses<ModelError>({it[2]})) << it[0];
  }
}

TEST(Likeness, EveryFamilyCanBeNamedAndAFamilyObjectIsTrusted) {
  for (const Family& family : built_in_families()) {
    EXPECT_THAT([&] { return Model::parse(config("x", R"("memory_slots": 16)"), family.name); },
                refuses<ModelError>({"cannot take this model for a " + family.name}));
    const std::string nested = R"("text_config": )" + config("x");
    EXPECT_TRUE(Model::parse(config("x", nested), family).tensors() ==
                small(family.name, nested).tensors());
  }
}

struct ModelFolder : testing::Test {
  void SetUp() override { std::filesystem::create_directory(path); }
  void TearDown() override { std::filesystem::remove_all(path); }
  void write(const char* name, std::string_view content) const {
    std::ofstream(path / name) << content;
  }
  void expect_refusal(const Strings& words) const {
    EXPECT_THAT([&] { return Model::open(path); }, refuses<ModelError>(words));
    EXPECT_THAT([&] { return Model::open(path, built_in_families()[0]); },
                refuses<ModelError>(words));
  }

  std::filesystem::path path = text(testing::TempDir(), "weightcast likeness ", getpid());
};

TEST_F(ModelFolder, WeightsSettleADoubtfulFamilyOnceTheyAreAdopted) {
  write("config.json", dense("llama"));
  EXPECT_THAT([&] { return Model::open(path, "qwen2"); }, refuses<ModelError>({"its family is"}));
  write("model.safetensors", "");
  Model model = Model::open(path, "qwen2");
  EXPECT_THAT([&] { model.check(TrainerSizes{}); }, refuses<ModelError>({"its family is"}));
  EXPECT_THAT([&] { model.adopt(small("llama").tensors()); }, refuses<CheckpointError>({"a bias"}));
  EXPECT_THAT([&] { return model.rollout_tensors({}, 0); }, refuses<ModelError>({"its family is"}));
  model.adopt(small("qwen2").tensors());
  EXPECT_NO_THROW(model.check(TrainerSizes{}));
}

TEST_F(ModelFolder, ModelOptsQuantisationIsRefused) {
  write("config.json", dense("llama"));
  for (const auto& [declared, cause] : std::vector<std::array<std::string, 2>>{
           {R"({"quantization": {"quant_algo": "FP8"}})", "ModelOpt's FP8 weights"},
           {R"({"quant_algo": "NVFP4"})", "ModelOpt's NVFP4 weights"},
           {R"({"quantization": {"quant_algo": null, "kv_cache_quant_algo": "FP8"}})", "KV cache"},
           {"{}", "no quant_algo"},
           {"", "not valid JSON"}}) {
    write("hf_quant_config.json", declared);
    expect_refusal({"hf_quant_config.json: ", cause});
  }
  write("hf_quant_config.json", R"({"quantization": {"quant_algo": null}})");
  EXPECT_TRUE(Model::open(path).tensors() == small("llama").tensors());
}

TEST_F(ModelFolder, OtherDeclarationsOfQuantisationAreRefused) {
  for (const char* field : {"compression_config", "quantization", "text_config"}) {
    write("config.json", dense("llama", text('"', field, R"(": {"quantization_config": {}})")));
    expect_refusal({"declares a quantisation", field});
  }
  for (const auto& [scheme, cause] : std::vector<std::array<std::string, 2>>{
           {R"("fp8", "store_dtype": "mxfp4")", "mxfp4"},
           {R"("compressed-tensors", "sparsity_config": {"format": "sparse-24"})", "sparse-24"},
           {R"("compressed-tensors", "transform_config": {"config_groups": {}})", "transform_"}}) {
    write("config.json",
          dense("llama", text(R"("quantization_config": {"quant_method": )", scheme, "}")));
    expect_refusal({cause});
  }
  write("config.json", dense("llama"));
  for (const char* name : {"quantize_config.json", "quant_config.json"}) {
    write(name, R"({"bits": 4})");
    expect_refusal({name});
    std::filesystem::remove(path / name);
  }
}

TEST(Likeness, AdoptSaysWhyACheckpointsNamesDiffer) {
  Model model = small("llama");
  std::vector<TensorSpec> stored = model.tensors();
  for (TensorSpec& tensor : stored) {
    tensor.name.insert(0, "_orig_mod.");
  }
  EXPECT_THAT([&] { model.adopt(stored); },
              refuses<CheckpointError>({"the checkpoint's names have the prefix `_orig_mod.`"}));
}

}  // namespace
}  // namespace weightcast::samples
