// The built-in families. Their defaults are those of transformers' config classes.
#include <set>
#include <utility>

#include "base/text.hpp"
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

Block qwen3_attention(const Config& config) {
  const bool bias = config.flag("attention_bias");
  return attention(config, {.qkv_bias = bias, .output_bias = bias, .qk_norm = true});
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

}  // namespace
}  // namespace blocks

const std::vector<Family>& built_in_families() {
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
  };
  return families;
}

}  // namespace weightcast
