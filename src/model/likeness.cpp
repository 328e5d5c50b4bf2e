#include "model/likeness.hpp"

#include <algorithm>
#include <array>
#include <map>
#include <nlohmann/json.hpp>
#include <set>

#include "base/name_set.hpp"
#include "base/text.hpp"

namespace weightcast::model {
namespace {

using Json = nlohmann::json;

/// A model type that has a family's tensors.
struct Relative {
  std::string_view type;
  std::string_view family;
  std::string_view defaults = "{}";  ///< where its config class has others than the family's
  std::string_view fixed = "{}";     ///< fields that it does not follow as the family does
};

constexpr std::string_view kNoBiases = R"({"attention_bias": false, "mlp_bias": false})";
constexpr std::string_view kEightKeyHeads = R"({"num_key_value_heads": 8})";
constexpr std::string_view kEightWideKeyHeads = R"({"num_key_value_heads": 8, "head_dim": 128})";

constexpr auto kRelatives = std::to_array<Relative>({
    {"cwm", "llama", kEightWideKeyHeads, R"({"attention_bias": false})"},
    {"ernie4_5", "llama",
     R"({"num_key_value_heads": 2, "head_dim": 128, "tie_word_embeddings": true})", kNoBiases},
    {"gemma", "llama",
     R"({"num_key_value_heads": 16, "head_dim": 256, "tie_word_embeddings": true})",
     R"({"mlp_bias": false})"},
    {"granite", "llama"},
    {"helium", "llama", R"({"num_key_value_heads": 20, "head_dim": 128})",
     R"({"attention_bias": false})"},
    {"ministral", "llama", kEightKeyHeads, kNoBiases},
    {"ministral3", "llama", kEightWideKeyHeads, kNoBiases},
    {"mistral", "llama", kEightKeyHeads, kNoBiases},
    {"smollm3", "llama", R"({"num_key_value_heads": 4, "tie_word_embeddings": true})"},
    {"mimo", "qwen2"},
    {"seed_oss", "qwen2", kEightWideKeyHeads},
    {"mellum", "qwen3_moe", R"({"head_dim": 128})"},
    {"glm4_moe_lite", "deepseek_v3", R"({"q_lora_rank": 768, "first_k_dense_replace": 1})"},
    {"kimi_k2", "deepseek_v3"},
});

/// The relatives that also compute as their families do, and so need not be named.
constexpr auto kAliases = std::to_array<std::string_view>({"kimi_k2", "mistral"});

/// Types with other tensors than any family's, such as further norms, which their configs need not
/// mention. A test tries every type in transformers.
const std::set<std::string_view> kLookalikes{
    // In transformers
    "apertus", "arcee", "axk1", "bitnet", "cohere", "cohere2", "cohere_compass_text", "deepseek_v2",
    "diffllama", "dots1", "exaone4", "flex_olmo", "gemma2", "gemma3_text", "glm", "glm4",
    "gpt_neox", "gpt_oss", "granite_swa", "granitemoe", "granitemoeshared", "hunyuan_v1_dense",
    "hunyuan_v1_moe", "hyperclovax", "jais2", "minimax_m2", "nanochat", "nemotron", "olmo", "olmo2",
    "olmo3", "olmoe", "persimmon", "phi", "phi3", "phimoe", "qwen2_moe", "stablelm", "starcoder2",
    "vaultgemma",
    // With code of their own
    "baichuan", "internlm2", "orion"};

/// Fields that every family follows, or that decide no tensor.
const std::vector<std::string> kCommonFields{
    // Sizes and identity
    "architectures", "auto_map", "dtype", "torch_dtype", "head_dim", "hidden_size",
    "intermediate_size", "model_type", "num_attention_heads", "num_hidden_layers",
    "num_key_value_heads", "quantization_config", "tie_word_embeddings", "vocab_size",
    // Positions and masks
    "*max_position_embeddings", "*_length", "*max_seq_len", "rope_*", "no_rope_*", "*rotary_*",
    "use_mrope", "*sliding_window*", "max_window_layers", "use_bidirectional_attention",
    // Constants
    "*_multiplier", "logits_scaling", "scale_emb", "dim_model_base", "*_eps", "*_epsilon",
    "initializer_range",
    // Routing
    "num_experts_per_tok", "norm_topk_prob", "n_group", "topk_group", "routed_scaling_factor",
    "scoring_func", "seq_aux", "ep_size",
    // Training, generation and bookkeeping
    "_*", "*_token_id", "*_token_ids", "*dropout*", "*attn_implementation", "use_flash_attn*",
    "use_cache", "cache_implementation", "gradient_checkpointing", "pretraining_tp", "output_*s",
    "return_dict*", "do_sample", "num_beam*", "num_return_sequences", "top_k", "top_p", "typical_p",
    "temperature", "*_penalty", "*suppress_tokens", "id2label", "label2id", "is_decoder",
    "is_llama_config", "tokenizer_class", "transformers*", "unsloth*"};

/// How one family treats the fields that are not common to all.
struct FamilyFields {
  std::vector<std::string> followed = {};
  std::string_view fixed = "{}";  ///< the only values that describe it
};

constexpr std::string_view kQueryKeyNorms = R"({"use_qk_norm": true, "qk_layernorm": true})";

const std::map<std::string_view, FamilyFields> kFamilyFields{
    {"llama", {{"attention_bias", "mlp_bias"}}},
    {"qwen2", {{}, R"({"attention_bias": true, "qkv_bias": true, "use_qkv_bias": true})"}},
    {"qwen3", {{"attention_bias"}, kQueryKeyNorms}},
    {"qwen3_moe",
     {{"attention_bias", "decoder_sparse_step", "mlp_only_layers", "moe_intermediate_size",
       "num_experts", "num_local_experts"},
      kQueryKeyNorms}},
    {"mixtral", {{"num_experts", "num_local_experts"}}},
    {"deepseek_v3",
     {{"attention_bias", "first_k_dense_replace", "kv_lora_rank", "moe_intermediate_size",
       "moe_layer_freq", "n_routed_experts", "n_shared_experts", "num_local_experts",
       "num_nextn_predict_layers", "q_lora_rank", "qk_head_dim", "qk_nope_head_dim",
       "qk_rope_head_dim", "v_head_dim"},
      R"({"topk_method": "noaux_tc"})"}},
};

/// What a field asks for, going by its name. The first match counts.
constexpr auto kMeanings = std::to_array<std::array<std::string_view, 2>>({
    {"vision_*", "a vision tower"},
    {"audio_*", "an audio tower"},
    {"index_*", "an attention indexer"},
    {"*mamba*", "state-space layers"},
    {"*sink*", "attention sinks"},
    {"*lora_rank", "latent attention"},
    {"*shared*", "shared experts"},
    {"*expert*", "experts"},
    {"*nextn*", "multi-token-prediction layers"},
    {"*mtp*", "multi-token-prediction layers"},
    {"*qk_*norm*", "query and key norms"},
    {"*bias", "biases"},
});

const Relative* find_relative(std::string_view type) {
  const auto* const found = std::ranges::find(kRelatives, type, &Relative::type);
  return found == kRelatives.end() ? nullptr : found;
}

/// The family that the config's type or class is known to be built like, or else an empty name.
std::string_view known_family(const Config& config) {
  const std::string type = config.string("model_type");
  if (const Relative* relative = find_relative(type)) {
    return relative->family;
  }
  const std::vector<Family>& families = built_in_families();
  const std::vector<std::string> classes = config.strings("architectures");
  auto found = std::ranges::find(families, type, &Family::name);
  if (found == families.end()) {
    found = std::ranges::find_first_of(families, classes, {}, &Family::architecture);
  }
  return found == families.end() ? std::string_view() : found->name;
}

/// Whether `mlp_layer_types` gives experts to the same layers as the family does.
bool has_same_sparse_layers(const Config& config, const Family& family) {
  const std::vector<Block> blocks = family.table(config).blocks;
  std::int64_t layer = 0;
  for (const std::string& type : config.strings("mlp_layer_types")) {
    const bool is_sparse = std::ranges::any_of(blocks, [&](const Block& block) {
      return block.experts.value > 0 && (!block.in_layer || block.in_layer(layer));
    });
    if (type != (is_sparse ? "sparse" : "dense")) {
      return false;
    }
    ++layer;
  }
  return true;
}

bool asks_for_nothing(const std::string& field, const Json& value, const Config& config) {
  if (field == "layer_types") {
    return std::ranges::all_of(config.strings(field), [](const std::string& type) {
      return type == "full_attention" || type == "sliding_attention";
    });
  }
  if (field == "hidden_act" || field == "hidden_activation") {
    // The other activations come with no gate, or with weights of their own.
    const std::string name = config.string(field);
    return name.empty() || name == "silu" || name.starts_with("swi") || name.starts_with("gelu");
  }
  // A fraction is neither a size nor a switch. Null counts as empty.
  return value.is_number_float() || value.empty() || value == false || value == 0 ||
         (value.is_string() && config.string(field).empty());
}

/// The fields that neither the family nor the list of harmless ones accounts for.
std::vector<std::string> find_strange_fields(const Json& fields, const Config& config,
                                             const Family& family, const Relative* relative) {
  const FamilyFields& reading = kFamilyFields.at(family.name);
  Json fixed = Json::parse(reading.fixed);
  fixed.update(Json::parse(relative != nullptr ? relative->fixed : "{}"));
  const NameSet common(kCommonFields);
  std::vector<std::string> strange;
  for (const auto& [field, value] : fields.items()) {
    const bool fits = fixed.contains(field)
                          ? value.is_null() || value == fixed[field]
                          : common.contains(field) || field == "mlp_layer_types" ||
                                std::ranges::count(reading.followed, field) > 0 ||
                                asks_for_nothing(field, value, config);
    if (!fits) {
      strange.push_back(field);
    }
  }
  return strange;
}

std::string describe_fields(const Json& fields, std::vector<std::string> strange) {
  for (const auto& [pattern, meaning] : kMeanings) {
    for (const std::string& field : strange) {
      if (matches(pattern, field) && fields[field] != false) {
        return text(field, " asks for ", meaning, " that the family lacks");
      }
    }
  }
  for (std::string& field : strange) {
    field.resize(std::min<std::size_t>(field.size(), 80));
  }
  return text("the family does not follow ", abridged(strange, 4),
              ", which may change its tensors");
}

std::optional<std::string> find_qwen3_5_extension(const Config& config, bool has_tower) {
  if (has_tower && !config.object("vision_config").counts("deepstack_visual_indexes").empty()) {
    return "deepstack_visual_indexes asks for mergers that the family lacks";
  }
  const Config language = has_tower ? config.object("text_config") : config;
  if (language.flag("layer_scale")) {
    return "layer_scale asks for scales that the family lacks";
  }
  if (language.flag("qkv_bias") && !language.flag("attention_bias")) {
    return "qkv_bias asks for other biases than attention_bias does";
  }
  return std::nullopt;
}

}  // namespace

Kinship find_kinship(const Config& config) {
  const std::string type = config.string("model_type");
  const Relative* relative = find_relative(type);
  return {relative != nullptr ? relative->family : "", std::ranges::count(kAliases, type) > 0};
}

std::string defaults_for(const Config& config, const Family& family) {
  const Relative* relative = find_relative(config.string("model_type"));
  if (relative == nullptr || relative->family != family.name) {
    return family.defaults;
  }
  Json defaults = Json::parse(family.defaults);
  defaults.update(Json::parse(relative->defaults));
  return defaults.dump();
}

std::optional<std::string> find_unlikeness(std::string_view json, const Config& config,
                                           const Family& family) {
  const std::string type = config.string("model_type");
  const std::string_view known = known_family(config);
  if (!known.empty() && known != family.name) {
    return text("its family is ", known);
  }
  if (!kFamilyFields.contains(family.name)) {
    return text("no class but ", family.architecture, " is known to have its tensors");
  }
  const Json fields = Json::parse(json);
  if (auto strange = find_strange_fields(fields, config, family, find_relative(type));
      !strange.empty()) {
    return describe_fields(fields, std::move(strange));
  }
  if (kLookalikes.contains(type)) {
    return text("the type ", type, " has other tensors");
  }
  for (const std::string& name : config.strings("architectures")) {
    if (!name.ends_with("ForCausalLM") && !name.ends_with("LMHeadModel")) {
      return text(name, " is not a causal language model, so its head differs");
    }
  }
  if (config.has("mlp_layer_types") && !has_same_sparse_layers(config, family)) {
    return "mlp_layer_types gives experts to other layers";
  }
  // transformers 4 leaves the field out of a file in which it is true.
  if (known.empty() && config.has("transformers_version") && !config.has("tie_word_embeddings")) {
    return "tie_word_embeddings is missing, and its default depends on the model's class";
  }
  return std::nullopt;
}

std::optional<std::string> find_extension(const Config& config, const Family& family) {
  if (family.name == "llama" && config.has("qkv_bias") &&
      config.flag("qkv_bias") != config.flag("attention_bias")) {
    return "qkv_bias asks for other biases than attention_bias does";
  }
  if (family.name == "qwen2" && config.flag("qk_norm")) {
    return "qk_norm asks for query and key norms that the family lacks";
  }
  if (family.name == "qwen3_moe" && config.count("shared_expert_intermediate_size") > 0) {
    return "shared_expert_intermediate_size asks for shared experts that the family lacks";
  }
  if (family.name == "deepseek_v3" && config.has("index_topk")) {
    return "index_topk asks for an attention indexer that the family lacks";
  }
  if (family.name.starts_with("qwen3_5")) {
    return find_qwen3_5_extension(config, !family.name.ends_with("_text"));
  }
  return std::nullopt;
}

}  // namespace weightcast::model
