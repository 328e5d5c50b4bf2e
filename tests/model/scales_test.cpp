#include <cstring>

#include "model/samples.hpp"
#include "model/tiling.hpp"

namespace weightcast::samples {
namespace {

using testing::ElementsAre;
using testing::IsEmpty;
using Stored = std::vector<TensorSpec>;

struct Refusal {
  std::string input;
  std::string cause;
};

constexpr const char* kLayer = "model.layers.1.";
constexpr const char* kWide = R"("hidden_size": 200, "intermediate_size": 768,
  "num_hidden_layers": 2, "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 64,
  "moe_intermediate_size": 256, "q_lora_rank": 128, "kv_lora_rank": 160, "qk_rope_head_dim": 64,
  "qk_nope_head_dim": 64, "v_head_dim": 128)";

std::string in_blocks(std::string_view more = R"("fmt": "e4m3")") {
  return text(R"({"quant_method": "fp8", "weight_block_size": [128, 128], )", more, "}");
}

std::string per_channel(std::string_view more = R"("ignore": ["lm_head"])",
                        std::string_view group = R"("output_activations": null)") {
  return text(R"({"quant_method": "compressed-tensors", "format": "float-quantized",
    "config_groups": {"group_0": {"targets": ["Linear"], "input_activations": {"dynamic": true},
      "weights": {"num_bits": 8, "type": "float", "strategy": "channel", "symmetric": true}, )",
              group, "}}, ", more, "}");
}

Model wide(std::string_view type, const std::string& scheme, std::string_view fields = R"("": 0)") {
  return small(type, text(kWide, R"(, "quantization_config": )", scheme, ", ", fields));
}

/// The modules of layer 1 that are quantised, with one expert standing for all.
Strings quantised(const Model& model) {
  Strings modules;
  for (const TensorSpec& tensor : model.tensors()) {
    const bool later_expert = tensor.name.find(".experts.") != std::string::npos &&
                              tensor.name.find(".experts.0.") == std::string::npos;
    if (tensor.dtype == DType::float8_e4m3fn && tensor.name.starts_with(kLayer) && !later_expert) {
      modules.push_back(tensor.name.substr(0, tensor.name.rfind('.')).substr(std::strlen(kLayer)));
    }
  }
  return modules;
}

Strings parts_of(const LocalTensor& local) {
  Strings parts;
  for (const Part& part : local.parts) {
    const std::string& name = part.tensor.name;
    parts.push_back(text(name.substr(name.rfind('.', name.rfind('.') - 1) + 1), part.box));
  }
  return parts;
}

TensorSpec& layer_entry(Stored& stored, std::string_view name) {
  const std::string whole = text(kLayer, name);
  return stored.at(std::ranges::find(stored, whole, &TensorSpec::name) - stored.begin());
}

void drop(Stored& stored, std::string_view name) {
  std::erase(stored, TensorSpec(layer_entry(stored, name)));
}

void dequantise(Stored& stored, std::string_view module) {
  layer_entry(stored, text(module, ".weight")).dtype = DType::bfloat16;
  drop(stored, text(module, ".weight_scale_inv"));
}

TEST(Scales, TheConfigQuantisesProjectionsAndExpertsAlone) {
  const Model model = wide("qwen3_moe", in_blocks());
  EXPECT_THAT(
      quantised(model),
      ElementsAre("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj", "self_attn.o_proj",
                  "mlp.experts.0.gate_proj", "mlp.experts.0.up_proj", "mlp.experts.0.down_proj"));
  EXPECT_EQ(named(model.tensors(), "lm_head.weight").dtype, DType::bfloat16);
  EXPECT_THAT(under(model.tensors(), text(kLayer, "self_attn.o_proj.")),
              ElementsAre("weight [200, 512]", "weight_scale_inv [2, 4]"));
  EXPECT_THAT(under(wide("llama", per_channel()).tensors(), text(kLayer, "self_attn.o_proj.")),
              ElementsAre("weight [200, 512]", "weight_scale [200, 1]"));
}

TEST(Scales, ExclusionsAreWholeModulesAndNeverSubstrings) {
  const Strings all = quantised(wide("llama", in_blocks()));
  const auto excluded = [&](const std::string& scheme) {
    Strings left_out = all;
    for (const std::string& module : quantised(wide("llama", scheme))) {
      std::erase(left_out, module);
    }
    return left_out;
  };
  EXPECT_THAT(excluded(in_blocks(R"("modules_to_not_convert": ["model.layers.1.mlp.gate",
                "mlp.gate", "gate", "proj", "model.layers.11", "model.layers.1.self", ""])")),
              IsEmpty());
  EXPECT_THAT(excluded(per_channel(R"("ignore": ["re:.*mlp.gate$", "re:.*gate"])")), IsEmpty());
  for (const std::string& scheme :
       {in_blocks(R"("modules_to_not_convert": ["model.layers.1.self_attn.o_proj"])"),
        in_blocks(R"("ignored_layers": ["o_proj"])"),
        per_channel(R"("ignore": ["re:^model\\.layers\\..*\\.o_proj$"])")}) {
    EXPECT_THAT(excluded(scheme), ElementsAre("self_attn.o_proj")) << scheme;
  }
  const Strings mlp{"mlp.gate_proj", "mlp.up_proj", "mlp.down_proj"};
  EXPECT_EQ(excluded(per_channel(R"("ignore": ["model.layers.1.mlp"])")), mlp);
  EXPECT_EQ(excluded(per_channel(R"("ignore": [])", R"("targets": ["re:.*self_attn.*"])")), mlp);
}

TEST(Scales, ListsThatCannotBeFollowedAreRefusedUntilWeightsDecide) {
  std::string many = R"("*0")";
  for (int i = 0; i < 64; ++i) {
    many += R"(, "*0")";
  }
  for (const auto& [list, cause] :
       {Refusal{R"x("re:.*(q|k|v)_proj")x", "re:.*(q|k|v)_proj"},
        {R"("k_proj")", "model.layers.0.self_attn.k_proj.weight (bfloat16) with"},
        {many, "more than 64 wildcards"}}) {
    Model model = wide("llama", per_channel(text(R"("ignore": [)", list, "]")));
    EXPECT_THAT([&] { model.check(TrainerSizes()); }, refuses<ModelError>({cause}));
    EXPECT_THAT([&] { model.check(RolloutSizes()); }, refuses<ModelError>({cause}));
    model.adopt(wide("llama", per_channel()).tensors());
    EXPECT_NO_THROW(model.check(RolloutSizes()));
  }
}

TEST(Scales, OtherQuantisationsAreRefusedWithWhatIsSupported) {
  const auto weights = [](const char* fields) {
    return per_channel(R"("ignore": [])", text(R"("weights": {)", fields, "}"));
  };
  for (const auto& [scheme, cause] : std::vector<Refusal>{
           {R"({"quant_method": "gptq", "bits": 4})", "gptq"},
           {R"({"quant_method": "awq"})", "awq"},
           {R"({"quant_method": "fp8"})", "per-tensor"},
           {in_blocks(R"("activation_scheme": "static")"), "static"},
           {in_blocks(R"("weight_block_size": [1, 32])"), "[1, 32]"},
           {in_blocks(R"("weight_block_size": [128])"), "of 1 numbers"},
           {in_blocks(R"("fmt": "e5m2")"), "e5m2"},
           {weights(R"("num_bits": 4, "type": "int", "strategy": "group")"), "4-bit int"},
           {weights(R"("num_bits": 8, "type": "int", "strategy": "channel")"), "8-bit int"},
           {weights(R"("type": "float", "strategy": "tensor")"), "\"tensor\""},
           {weights(R"("type": "float", "strategy": "channel", "symmetric": false)"), "asymmetric"},
           {per_channel(R"("ignore": [])", R"("input_activations": {"dynamic": false})"), "static"},
           {per_channel(R"("kv_cache_scheme": {})"), "kv_cache_scheme"}}) {
    EXPECT_THAT([&] { return wide("llama", scheme); },
                refuses<ModelError>({"config.json", cause, "[128, 128]", "per channel"}));
  }
  EXPECT_THAT([] { return wide("llama", "3"); },
              refuses<ModelError>({"quantization_config must be an object"}));
  EXPECT_THAT([&] { return wide("llama", weights(R"("num_bits": "8")")); },
              refuses<ModelError>({"quantization_config.config_groups.group_0.weights.num_bits"}));
}

TEST(Scales, StoredTensorsOutrankTheConfig) {
  Stored stored = wide("llama", in_blocks()).tensors();
  dequantise(stored, "mlp.down_proj");
  layer_entry(stored, "self_attn.o_proj.weight_scale_inv").dtype = DType::bfloat16;
  Model model = wide("llama", in_blocks(R"("modules_to_not_convert": ["o_proj"])"));
  model.adopt(stored);
  EXPECT_TRUE(model.tensors() == stored);
  const auto held = model.rollout_tensors({}, 0);
  EXPECT_THAT(under(held, text(kLayer, "mlp.down_proj.")), ElementsAre("weight [200, 768]"));
  EXPECT_EQ(named(held, text(kLayer, "self_attn.o_proj.weight_scale_inv")).spec.dtype,
            DType::bfloat16);

  // Conversions to bfloat16 often leave the quantization_config behind.
  model.adopt(wide("llama", "null").tensors());
  EXPECT_THAT(quantised(model), IsEmpty());
  EXPECT_NO_THROW(model.check(RolloutSizes{.tp = 8}));
}

TEST(Scales, AWeightAndAScaleThatDoNotMatchAreRefusedByName) {
  Model model = wide("qwen3_moe", in_blocks());
  const auto expect_refused = [&](const auto& spoil, const Strings& words) {
    Stored stored = model.tensors();
    spoil(stored);
    EXPECT_THAT([&] { model.adopt(stored); }, refuses<CheckpointError>(words));
  };
  const std::string weight = "self_attn.o_proj.weight";
  const std::string scale = weight + "_scale_inv";
  expect_refused([&](Stored& all) { drop(all, scale); }, {"FP8 with no scale", kLayer + scale});
  expect_refused([&](Stored& all) { layer_entry(all, weight).dtype = DType::bfloat16; },
                 {text(scale, " with ", kLayer, weight, " (bfloat16)")});
  expect_refused([&](Stored& all) { layer_entry(all, weight).dtype = DType::float8_e5m2; },
                 {weight + " (float8_e5m2)"});
  expect_refused([&](Stored& all) { layer_entry(all, scale).shape = {4, 2}; },
                 {scale + " is [4, 2] and not [2, 4]"});
  expect_refused([&](Stored& all) { layer_entry(all, scale).dtype = DType::uint8; },
                 {scale + " (uint8)"});
  expect_refused([](Stored& all) { dequantise(all, "self_attn.v_proj"); },
                 {"Fused", "v_proj.weight (bfloat16) with", "q_proj.weight (float8_e4m3fn)"});
  expect_refused([](Stored& all) { dequantise(all, "mlp.experts.4.down_proj"); },
                 {"Fused", "experts.4.down_proj.weight (bfloat16)"});
  expect_refused(
      [](Stored& all) {
        layer_entry(all, "self_attn.k_proj.weight_scale_inv").dtype = DType::float16;
      },
      {"Fused", "k_proj.weight_scale_inv (float16)"});
  expect_refused(
      [](Stored& all) { layer_entry(all, "mlp.gate.weight").dtype = DType::float8_e4m3fn; },
      {"only projections and experts may be: model.layers.1.mlp.gate.weight."});
  EXPECT_THAT(
      [&] { wide("qwen3_moe", "null").adopt(model.tensors()); },
      refuses<CheckpointError>({"no quantization_config: model.layers.0.self_attn.q_proj"}));
}

/// Every scale follows its weight, is tiled once, and has the blocks under each of its parts.
void expect_scales_cover(const std::vector<LocalTensor>& held, const std::string& suffix,
                         const Shape& block) {
  int scales = 0;
  for (std::size_t i = 0; i < held.size(); ++i) {
    ASSERT_EQ(held[i].role == Role::scale, i > 0 && held[i - 1].spec.dtype == DType::float8_e4m3fn);
    if (held[i].role != Role::scale) {
      continue;
    }
    ++scales;
    const LocalTensor& weight = held[i - 1];
    EXPECT_EQ(held[i].spec.name, weight.spec.name + suffix);
    expect_tiled(held[i]);
    ASSERT_EQ(held[i].parts.size(), weight.parts.size());
    for (std::size_t p = 0; p < weight.parts.size(); ++p) {
      const auto& [offset, extent] = weight.parts[p].box;
      const Part& blocks = held[i].parts[p];
      EXPECT_EQ(blocks.tensor.name, weight.parts[p].tensor.name + suffix);
      for (std::size_t dim = 0; dim < 2; ++dim) {
        const std::int64_t begin = blocks.box.offset[dim] * block[dim];
        const std::int64_t end = begin + (blocks.box.extent[dim] * block[dim]);
        const std::int64_t spare_before = offset[dim] - begin;
        const std::int64_t spare_after = end - (offset[dim] + extent[dim]);
        EXPECT_TRUE(spare_before >= 0 && spare_before < block[dim]) << weight.spec.name;
        EXPECT_TRUE(spare_after >= 0 && spare_after < block[dim]) << weight.spec.name;
      }
    }
  }
  EXPECT_GT(scales, 0);
}

TEST(Scales, ATrainerHoldsEveryBlockThatItTouches) {
  for (const char* type : {"qwen3_moe", "deepseek_v3"}) {
    const Model blocks = wide(type, in_blocks());
    const Model channels = wide(type, per_channel());
    for (const TrainerSizes sizes : {TrainerSizes{}, {.tp = 8, .ep = 2, .etp = 4}}) {
      for (int rank = 0; rank < sizes.ranks(); ++rank) {
        expect_scales_cover(blocks.trainer_tensors(sizes, rank), "_scale_inv", {128, 128});
        expect_scales_cover(channels.trainer_tensors(sizes, rank), "_scale", {1, 1 << 20});
      }
    }
  }
  // Rows 96 to 192 of gate and of up.
  EXPECT_THAT(
      parts_of(named(wide("llama", in_blocks()).trainer_tensors({.tp = 8}, 1),
                     "decoder.layers.0.mlp.linear_fc1.weight_scale_inv")),
      ElementsAre("gate_proj.weight_scale_inv[0:2, 0:2]", "up_proj.weight_scale_inv[0:2, 0:2]"));
}

TEST(Scales, AnEngineHoldsThemFusedAndStackedLikeTheirWeights) {
  const auto held = wide("deepseek_v3", in_blocks()).rollout_tensors({.tp = 2}, 1);
  expect_scales_cover(held, "_scale_inv", {128, 128});
  EXPECT_THAT(under(held, text(kLayer, "mlp.experts.")),
              ElementsAre("w13_weight [6, 256, 200]", "w13_weight_scale_inv [6, 2, 2]",
                          "w2_weight [6, 200, 128]", "w2_weight_scale_inv [6, 2, 1]"));
  EXPECT_THAT(parts_of(named(held, text(kLayer, "self_attn.fused_qkv_a_proj.weight_scale_inv"))),
              ElementsAre("q_a_proj.weight_scale_inv[0:1, 0:2]",
                          "kv_a_proj_with_mqa.weight_scale_inv[0:2, 0:2]"));

  const auto rows = wide("qwen3_moe", per_channel()).rollout_tensors({.tp = 4}, 3);
  expect_scales_cover(rows, "_scale", {1, 1 << 20});
  EXPECT_THAT(under(rows, text(kLayer, "mlp.experts.")),
              ElementsAre("w13_weight [6, 128, 200]", "w13_weight_scale [6, 128, 1]",
                          "w2_weight [6, 200, 64]", "w2_weight_scale [6, 200, 1]"));
}

TEST(Scales, AnEnginesShardMayNotCutABlock) {
  const auto expect_refused = [](const Model& model, RolloutSizes sizes, const Strings& words) {
    EXPECT_THAT([&] { model.check(sizes); }, refuses<ModelError>(words));
  };
  expect_refused(wide("llama", in_blocks()), {.tp = 4},
                 {"tp=4 cuts FP8 blocks of 128: it gives each rank 64 of the rows of "
                  "model.layers.0.self_attn.k_proj.weight (256) in config.json; tp can be 1, 2"});
  // One key head goes whole to every rank.
  const Model experts =
      wide("qwen3_moe", in_blocks(), R"("num_key_value_heads": 1, "head_dim": 128)");
  expect_refused(experts, {.tp = 4}, {"experts.0.gate_proj.weight (256)", "make ep equal to tp"});
  EXPECT_NO_THROW(experts.check(RolloutSizes{.tp = 4, .ep = 4}));
  expect_refused(wide("deepseek_v3", in_blocks(), R"("v_head_dim": 64, "n_routed_experts": 8,
                   "num_local_experts": 8)"),
                 {.tp = 8, .ep = 8}, {"64 of the columns of model.layers.0.self_attn.o_proj"});
  expect_refused(wide("llama", in_blocks(), R"("intermediate_size": 192)"), {},
                 {"gate_proj.weight (192)", "mlp.gate_up_proj.weight", "at any tp"});
}

}  // namespace
}  // namespace weightcast::samples
