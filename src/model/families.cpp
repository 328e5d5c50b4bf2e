// The built-in families. Their defaults are those of transformers' config classes.
#include <set>
#include <utility>

#include "base/text.hpp"
#include "model/vision.hpp"
#include "weightcast/family.hpp"

namespace weightcast {
namespace blocks {
namespace {

using InLayer = std::function<bool(std::int64_t)>;

Block only(Block block, InLayer in_layer) {
  block.in_layer = std::move(in_layer);
  return block;
}

/// transformers reads the number of experts under two names, and version 5 may write the other.
Size expert_count(const Config& config, std::string_view field, std::string_view alias) {
  Size count = config.size(config.has(alias) && !config.has(field) ? alias : field);
  const Size other = config.size(alias, count);
  if (other.value != count.value) {
    config.refuse(text(count, " and ", other, " disagree; remove the wrong one"));
  }
  return count;
}

Block qwen3_attention(const Config& config, bool output_gate = false) {
  const bool bias = config.flag("attention_bias");
  return attention(
      config, {.qkv_bias = bias, .output_bias = bias, .qk_norm = true, .output_gate = output_gate});
}

Table llama(const Config& config) {
  const bool bias = config.flag("attention_bias");
  return {{embedding(config), attention(config, {.qkv_bias = bias, .output_bias = bias}),
           dense_mlp(config, config.flag("mlp_bias")), head(config)}};
}

Table qwen2(const Config& config) {
  return {
      {embedding(config), attention(config, {.qkv_bias = true}), dense_mlp(config), head(config)}};
}

Table qwen3(const Config& config) {
  return {{embedding(config), qwen3_attention(config), dense_mlp(config), head(config)}};
}

Table qwen3_moe(const Config& config) {
  const std::vector<std::int64_t> listed = config.counts("mlp_only_layers");
  const InLayer sparse = [dense = std::set(listed.begin(), listed.end()),
                          step = config.size("decoder_sparse_step", {1}).value](auto layer) {
    return !dense.contains(layer) && (layer + 1) % step == 0;
  };
  const Experts moe{.count = expert_count(config, "num_experts", "num_local_experts"),
                    .intermediate = config.size("moe_intermediate_size")};
  return {.blocks = {embedding(config), qwen3_attention(config),
                     only(dense_mlp(config), std::not_fn(sparse)),
                     only(experts(config, moe), sparse), head(config)},
          .max_rollout_tp = moe.count};
}

Table mixtral(const Config& config) {
  const Experts moe{.count = expert_count(config, "num_local_experts", "num_experts"),
                    .intermediate = config.size("intermediate_size"),
                    .module = "block_sparse_moe",
                    .gate = "w1",
                    .up = "w3",
                    .down = "w2"};
  return {{embedding(config), attention(config), experts(config, moe), head(config)}};
}

Table deepseek_v3(const Config& config) {
  const InLayer sparse = [first = config.count("first_k_dense_replace"),
                          step = config.size("moe_layer_freq", {1}).value](auto layer) {
    return layer >= first && layer % step == 0;
  };
  const Size inner = config.size("moe_intermediate_size");
  const Experts moe{.count = expert_count(config, "n_routed_experts", "num_local_experts"),
                    .intermediate = inner,
                    .shared_intermediate = {config.count("n_shared_experts") * inner.value,
                                            "n_shared_experts * moe_intermediate_size"},
                    .router_bias = true};
  return {.blocks = {embedding(config), latent_attention(config),
                     only(dense_mlp(config), std::not_fn(sparse)),
                     only(experts(config, moe), sparse), head(config)},
          .ignored_layers = config.count("num_nextn_predict_layers")};
}

/// Which of Qwen3.5's layers have full attention. The others have a gated delta net.
InLayer full_attention_layers(const Config& config) {
  if (!config.has("layer_types")) {
    return [step = config.size("full_attention_interval", {4}).value](auto layer) {
      return (layer + 1) % step == 0;
    };
  }
  std::vector<bool> is_full;
  for (const std::string& type : config.strings("layer_types")) {
    if (type != "full_attention" && type != "linear_attention") {
      config.refuse(text("each of layer_types must be full_attention or linear_attention, not \"",
                         type.substr(0, 80), '"'));
    }
    is_full.push_back(type == "full_attention");
  }
  if (const Size layers = config.size("num_hidden_layers"); std::ssize(is_full) != layers.value) {
    config.refuse(text("layer_types has ", is_full.size(), " entries for ", layers,
                       "; give one for each layer"));
  }
  return [is_full](auto layer) { return is_full[static_cast<std::size_t>(layer)]; };
}

enum class Mlp : std::uint8_t { dense, experts };

/// Qwen3.5's language model, whose sizes are in `config`. `whole` is the top of the file.
Table qwen3_5_language(const Config& whole, const Config& config, Mlp mlp) {
  const InLayer full = full_attention_layers(config);
  Table table{.blocks = {embedding(config),
                         only(qwen3_attention(config, config.flag("attn_output_gate")), full),
                         only(gated_delta_net(config, whole.has("quantization_config")),
                              std::not_fn(full))},
              .ignored_prefixes = {"mtp."},
              .layers = config.size("num_hidden_layers")};
  if (mlp == Mlp::dense) {
    table.blocks.push_back(dense_mlp(config));
  } else {
    const Experts moe{.count = expert_count(config, "num_experts", "num_local_experts"),
                      .intermediate = config.size("moe_intermediate_size"),
                      .shared_intermediate = config.size("shared_expert_intermediate_size"),
                      .shared = "shared_expert",
                      .shared_gate = true};
    table.blocks.push_back(experts(config, moe));
    table.max_rollout_tp = moe.count;
  }
  // transformers and vLLM both disregard a `tie_word_embeddings` in `text_config`.
  Block last = head(config);
  last.rows.back().tied_to =
      whole.flag("tie_word_embeddings") ? table.blocks.front().rows.front().name : "";
  table.blocks.push_back(std::move(last));
  return table;
}

/// Gives a language model the names that it has beside a vision tower.
Table nested(Table table) {
  const auto rename = [](std::string& name) {
    if (constexpr std::string_view kModel = "model."; name.starts_with(kModel)) {
      name.insert(kModel.size(), "language_model.");
    }
  };
  rename(table.layer_prefix);
  table.megatron_layer_prefix.insert(0, "language_model.");
  for (Block& block : table.blocks) {
    if (block.place != Place::layers) {
      for (Row& row : block.rows) {
        rename(row.name);
        rename(row.tied_to);
        row.megatron.insert(0, "language_model.");
      }
    }
  }
  return table;
}

template <Mlp kMlp>
Table qwen3_5_text(const Config& config) {
  return qwen3_5_language(config, config, kMlp);
}

template <Mlp kMlp>
Table qwen3_5(const Config& config) {
  Table table = nested(qwen3_5_language(config, config.object("text_config"), kMlp));
  table.blocks.push_back(vision_tower(config.object("vision_config")));
  return table;
}

std::string qwen3_5_text_defaults(Mlp mlp) {
  return text(R"({"head_dim": 256, "attn_output_gate": true, "linear_conv_kernel_dim": 4,
      "linear_key_head_dim": 128, "linear_value_head_dim": 128, "linear_num_key_heads": 16,
      "linear_num_value_heads": 32, "shared_expert_intermediate_size": 512,
      "num_key_value_heads": )",
              mlp == Mlp::dense ? 4 : 2, '}');
}

std::string qwen3_5_defaults(Mlp mlp) {
  return text(R"({"vision_config": {"depth": 27, "hidden_size": 1152, "intermediate_size": 4304,
      "num_heads": 16, "in_channels": 3, "patch_size": 16, "spatial_merge_size": 2,
      "temporal_patch_size": 2, "out_hidden_size": 3584, "num_position_embeddings": 2304},
      "text_config": )",
              qwen3_5_text_defaults(mlp), '}');
}

}  // namespace
}  // namespace blocks

const std::vector<Family>& built_in_families() {
  using enum blocks::Mlp;
  static const std::vector<Family> families{
      {"llama", "LlamaForCausalLM", "{}", blocks::llama},
      {"qwen2", "Qwen2ForCausalLM", R"({"num_key_value_heads": 32})", blocks::qwen2},
      {"qwen3", "Qwen3ForCausalLM", R"({"num_key_value_heads": 32, "head_dim": 128})",
       blocks::qwen3},
      {"qwen3_moe", "Qwen3MoeForCausalLM",
       R"({"num_key_value_heads": 4, "intermediate_size": 6144})", blocks::qwen3_moe},
      {"mixtral", "MixtralForCausalLM", R"({"num_key_value_heads": 8})", blocks::mixtral},
      {"deepseek_v3", "DeepseekV3ForCausalLM",
       R"({"q_lora_rank": 1536, "first_k_dense_replace": 3, "n_shared_experts": 1,
           "num_nextn_predict_layers": 1})",
       blocks::deepseek_v3},
      {"qwen3_5", "Qwen3_5ForConditionalGeneration", blocks::qwen3_5_defaults(dense),
       blocks::qwen3_5<dense>},
      {"qwen3_5_moe", "Qwen3_5MoeForConditionalGeneration", blocks::qwen3_5_defaults(experts),
       blocks::qwen3_5<experts>},
      {"qwen3_5_text", "Qwen3_5ForCausalLM", blocks::qwen3_5_text_defaults(dense),
       blocks::qwen3_5_text<dense>},
      {"qwen3_5_moe_text", "Qwen3_5MoeForCausalLM", blocks::qwen3_5_text_defaults(experts),
       blocks::qwen3_5_text<experts>},
  };
  return families;
}

}  // namespace weightcast
