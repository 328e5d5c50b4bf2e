// The causes that are found for names that do not match.
#include "plan/names.hpp"

#include <gmock/gmock.h>

#include "base/text.hpp"

namespace weightcast::test {
namespace {

using TensorNames = std::vector<std::string>;

TensorNames decoder(int layers = 4, int experts = 2) {
  TensorNames names{"model.embed_tokens.weight", "model.norm.weight", "lm_head.weight"};
  for (int layer = 0; layer < layers; ++layer) {
    const std::string stem = text("model.layers.", layer, ".");
    for (const char* module : {"input_layernorm", "self_attn.q_proj", "self_attn.k_proj",
                               "self_attn.v_proj", "self_attn.o_proj", "mlp.gate"}) {
      names.push_back(text(stem, module, ".weight"));
    }
    for (int expert = 0; expert < experts; ++expert) {
      for (const char* module : {"gate_proj", "up_proj", "down_proj"}) {
        names.push_back(text(stem, "mlp.experts.", expert, ".", module, ".weight"));
      }
    }
  }
  return names;
}

TensorNames replaced(TensorNames names, const std::string& from, const std::string& to) {
  for (std::string& name : names) {
    if (const std::size_t at = name.find(from); at != std::string::npos) {
      name.replace(at, from.size(), to);
    }
  }
  return names;
}

TensorNames without(TensorNames names, const std::string& part) {
  std::erase_if(names,
                [&](const std::string& name) { return name.find(part) != std::string::npos; });
  return names;
}

TensorNames with(TensorNames names, const std::string& name) {
  names.push_back(name);
  return names;
}

std::string cause_of(const TensorNames& offered, const TensorNames& wanted = decoder()) {
  return plan::explain_names(offered, wanted).value_or("none");
}

auto says(const auto&... words) {
  return testing::AllOf(testing::HasSubstr(words)..., testing::SizeIs(testing::Lt(300)));
}

TEST(ExplainNames, APrefixIsFoundOnEitherSide) {
  for (const char* prefix : {"module.", "base_model.model.", "model.", "language_model."}) {
    const TensorNames wrapped = replaced(decoder(), "", prefix);
    const std::string words = text("'s names have the prefix `", prefix, "`, which");
    EXPECT_THAT(cause_of(wrapped), says("the trainer" + words));
    EXPECT_THAT(cause_of(decoder(), wrapped), says("the engine" + words));
  }
  EXPECT_THAT(cause_of(replaced(without(decoder(), "lm_head"), "model.", "")),
              says("the engine's names have the prefix `model.`"));
}

TEST(ExplainNames, TheModelInsideATrainersWrapperIsPointedAt) {
  const TensorNames wrapped = replaced(decoder(), "", "pretrained_model.");
  EXPECT_THAT(cause_of(with(wrapped, "v_head.weight")), says("wrapper's `.pretrained_model`"));
  EXPECT_THAT(cause_of(replaced(decoder(), "", "model.")), says("wrapper's `.model`"));
  EXPECT_THAT(cause_of(decoder(), wrapped), says("no part taken out of it"));
}

TEST(ExplainNames, SeveralWrappersAreFoundAtOnce) {
  const TensorNames compiled = replaced(decoder(), ".mlp", "._orig_mod.mlp");
  EXPECT_THAT(cause_of(compiled), says("have `._orig_mod`, which"));
  EXPECT_THAT(cause_of(replaced(compiled, "", "module.")), says("`module.`", "`._orig_mod`"));
}

TEST(ExplainNames, AnAdapterOutranksItsWrapper) {
  const TensorNames base =
      replaced(replaced(decoder(), "q_proj", "q_proj.base_layer"), "", "base_model.model.");
  const std::string module = "base_model.model.model.layers.0.self_attn.q_proj.";
  const TensorNames lora = with(base, module + "lora_A.default.weight");
  EXPECT_THAT(cause_of(lora), says("the trainer has a LoRA adapter", "merge"));
  EXPECT_THAT(cause_of(with(base, module + "ia3_l.default")), says("an adapter", "merge"));
  EXPECT_THAT(cause_of(base), says("`base_model.model.`"));
  EXPECT_THAT(cause_of(replaced(lora, "", "module."), lora), says("the prefix `module.`"));
}

TEST(ExplainNames, ARenamedComponentIsFound) {
  EXPECT_THAT(cause_of(replaced(decoder(), ".mlp.", ".block_sparse_moe.")),
              says("`block_sparse_moe` where the engine's have `mlp`"));
  EXPECT_THAT(cause_of(replaced(decoder(), "model.", "model.language_model."),
                       replaced(decoder(), "model.", "language_model.model.")),
              says("`model.language_model` where the engine's have `language_model.model`"));
  EXPECT_THAT(cause_of({"encoder.w", "decoder.w"}), says("no name in common"));
}

TEST(ExplainNames, LayersAndExpertsAreCounted) {
  EXPECT_THAT(cause_of(decoder(12)), says("`model.layers.*`", "12 (0 to 11)", "4 (0 to 3)"));
  EXPECT_THAT(cause_of(decoder(4, 1)), says("`model.layers.*.mlp.experts.*`", "2 (0 to 1)"));
  EXPECT_THAT(cause_of(replaced(decoder(), "layers.0", "layers.4")), says("4 (1 to 4)"));
}

TEST(ExplainNames, FusedTensorsAreFound) {
  const TensorNames fused =
      replaced(without(without(decoder(), "k_proj"), "v_proj"), "q_proj", "qkv_proj");
  EXPECT_THAT(cause_of(fused), says("the trainer fuses", "qkv_proj", "q_proj"));
  EXPECT_THAT(cause_of(decoder(), with(decoder(4, 0), "model.layers.0.mlp.experts.gate_up_proj")),
              says("the engine fuses", "experts.0."));
}

TEST(ExplainNames, ScalesAndCodesAreFound) {
  EXPECT_THAT(cause_of(decoder(), with(decoder(), "model.layers.0.mlp.gate.weight_scale_inv")),
              says("the engine has quantised weights"));
  EXPECT_THAT(cause_of(replaced(decoder(), "proj.weight", "proj.qweight")),
              says("the trainer has quantised weights"));
}

TEST(ExplainNames, TensorsThatTrainAreNotMistakenForOptionalOnes) {
  EXPECT_THAT(cause_of(without(decoder(), "lm_head")), says("tie_word_embeddings"));
  EXPECT_THAT(cause_of(with(decoder(), "model.layers.0.self_attn.q_proj.bias")), says("a bias"));
  EXPECT_THAT(cause_of(decoder(), with(decoder(), "model.layers.0.mlp.gate.expert_bias")),
              says("the trainer lacks a buffer"));
  EXPECT_THAT(cause_of(replaced(decoder(), "q_proj.weight", "q_proj.weight_orig")),
              says("computes a weight"));
  EXPECT_THAT(cause_of({"_fsdp_wrapped_module._flat_param"}), says("flattened"));
}

TEST(ExplainNames, NoCauseIsInvented) {
  const TensorNames critic = with(decoder(), "value_head.weight");
  const TensorNames seeing = with(decoder(), "visual.blocks.0.attn.qkv.weight");
  EXPECT_EQ(cause_of(decoder()), "none");
  EXPECT_EQ(cause_of(critic), "none");
  EXPECT_EQ(cause_of(decoder(), seeing), "none");
  EXPECT_EQ(cause_of(critic, seeing), "none");
  EXPECT_EQ(cause_of({}, {}), "none");
  EXPECT_EQ(cause_of(with(with(decoder(), ""), "..")), "none");
}

// A search that tried every pair would not end within the test's limit.
TEST(ExplainNames, AHundredThousandNamesAreExplained) {
  const TensorNames many = decoder(64, 512);
  EXPECT_THAT(cause_of(replaced(many, "", "module."), many), says("`module.`"));
  EXPECT_THAT(cause_of(replaced(many, ".mlp.", ".ffn."), many), says("`ffn`"));
}

}  // namespace
}  // namespace weightcast::test
