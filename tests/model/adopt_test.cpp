#include "model/samples.hpp"

namespace weightcast::samples {
namespace {

using testing::ElementsAre;
using testing::IsEmpty;
using Stored = std::vector<TensorSpec>;

TensorSpec& entry(Stored& stored, std::string_view name) {
  return stored.at(std::ranges::find(stored, name, &TensorSpec::name) - stored.begin());
}

Stored with_extras(const Model& model, const Stored& extras) {
  Stored stored = model.tensors();
  stored.insert(stored.end(), extras.begin(), extras.end());
  return stored;
}

TEST(Adopt, TakesEachTensorsDTypeAndLeavesCopiesAlone) {
  const Model original = small("llama");
  Stored stored = original.tensors();
  entry(stored, "model.norm.weight").dtype = DType::float32;
  const Stored expected = stored;
  std::ranges::reverse(stored);

  Model model = original;
  model.adopt(stored);
  EXPECT_TRUE(model.tensors() == expected);
  EXPECT_THAT(model.ignored(), IsEmpty());
  EXPECT_EQ(named(model.rollout_tensors({}, 0), "model.norm.weight").spec.dtype, DType::float32);
  EXPECT_EQ(named(model.trainer_tensors({}, 0), "decoder.final_layernorm.weight").spec.dtype,
            DType::float32);
  EXPECT_EQ(named(original.tensors(), "model.norm.weight").dtype, DType::bfloat16);
}

TEST(Adopt, TheTrainersRouterBiasStaysFloat32AndDeclaresACast) {
  const std::string name = "model.layers.1.mlp.gate.e_score_correction_bias";
  Model model = small("deepseek_v3");
  Stored stored = model.tensors();
  EXPECT_EQ(entry(stored, name).dtype, DType::float32);
  entry(stored, name).dtype = DType::bfloat16;
  model.adopt(stored);

  const auto bias = named(model.trainer_tensors({}, 0), "decoder.layers.1.mlp.router.expert_bias");
  EXPECT_EQ(bias.spec.dtype, DType::float32);
  EXPECT_EQ(bias.parts.at(0).tensor.dtype, DType::bfloat16);
  EXPECT_EQ(named(model.rollout_tensors({}, 0), name).spec.dtype, DType::bfloat16);
}

TEST(Adopt, OneErrorNamesEveryFaultAndChangesNothing) {
  Model model = small("llama");
  const Stored before = model.tensors();
  Stored stored = with_extras(model, {before.front()});
  entry(stored, "lm_head.weight").name = "score.weight";
  entry(stored, "model.norm.weight").shape = {9};
  entry(stored, "model.layers.2.self_attn.v_proj.weight").dtype = DType::float16;
  EXPECT_THAT([&] { model.adopt(stored); },
              refuses<CheckpointError>({"Missing: lm_head.weight.", "Unknown: score.weight.",
                                        "model.norm.weight is [9] and not [8]",
                                        "Stored twice: model.embed_tokens.weight.",
                                        "model.layers.2.self_attn.v_proj.weight (float16) with",
                                        "model.layers.2.self_attn.q_proj.weight (bfloat16)."}));
  EXPECT_TRUE(model.tensors() == before);
}

TEST(Adopt, StackedExpertsMustShareADType) {
  Model model = small("qwen3_moe");
  Stored stored = model.tensors();
  entry(stored, "model.layers.1.mlp.experts.5.down_proj.weight").dtype = DType::float32;
  EXPECT_THAT([&] { model.adopt(stored); },
              refuses<CheckpointError>({"experts.5.down_proj.weight (float32)"}));
}

TEST(Adopt, AbridgesALongListOfFaults) {
  Model model = small("llama");
  EXPECT_THAT([&] { model.adopt({}); }, refuses<CheckpointError>({"Missing", "and 31 more."}));
}

TEST(Adopt, ListsHarmlessExtras) {
  Model model = small("deepseek_v3", R"("tie_word_embeddings": true, "n_shared_experts": 0)");
  const Stored extras{{"model.layers.1.mlp.shared_experts.up_proj.weight", DType::bfloat16, {0, 8}},
                      {"lm_head.weight", DType::bfloat16, {150, 8}},
                      {"model.layers.0.self_attn.rotary_emb.inv_freq", DType::float32, {1}},
                      {"model.layers.4.eh_proj.weight", DType::bfloat16, {8, 16}}};
  const Stored clean = model.tensors();
  model.adopt(with_extras(model, extras));
  EXPECT_THAT(model.ignored(),
              ElementsAre(extras[0].name, extras[1].name, extras[2].name, extras[3].name));
  EXPECT_TRUE(model.tensors() == clean);
  model.adopt(clean);
  EXPECT_THAT(model.ignored(), IsEmpty());
}

TEST(Adopt, RefusesWhatOnlyResemblesAHarmlessExtra) {
  const auto expect_refused = [](Model model, const std::string& name) {
    const Stored stored = with_extras(model, {{name, DType::bfloat16, {3, 8}}});
    EXPECT_THAT([&] { model.adopt(stored); }, refuses<CheckpointError>({name}));
  };
  expect_refused(small("llama", R"("tie_word_embeddings": true)"), "lm_head.weight");
  expect_refused(small("llama"), "model.layers.4.eh_proj.weight");
  expect_refused(small("deepseek_v3"), "model.layers.5.eh_proj.weight");
  expect_refused(small("deepseek_v3"), "model.layers.3.eh_proj.weight");
  expect_refused(small("deepseek_v3", R"("n_shared_experts": 0)"),
                 "model.layers.1.mlp.shared_experts.up_proj.weight");
}

}  // namespace
}  // namespace weightcast::samples
