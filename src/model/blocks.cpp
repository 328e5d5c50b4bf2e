// Megatron's names are those of its Transformer Engine spec, with grouped experts.
#include <utility>

#include "base/text.hpp"
#include "model/linear.hpp"
#include "weightcast/family.hpp"

namespace weightcast::blocks {
namespace {

using Rows = std::vector<Row>;

constexpr const char* kEmbedding = "model.embed_tokens.weight";

std::int64_t hidden_size(const Config& config) { return config.size("hidden_size").value; }

/// Adds gate, up and down. `module` and `megatron` are their parent's two names.
void add_gated_mlp(Rows& rows, const std::string& module, const std::string& megatron,
                   std::int64_t hidden, const Size& inner, bool bias) {
  for (const char* half : {".gate_proj", ".up_proj"}) {
    add_linear(rows,
               {module + half,
                {inner.value, hidden},
                megatron + ".linear_fc1",
                module + ".gate_up_proj",
                Split::rows,
                inner},
               bias);
  }
  add_linear(rows,
             {module + ".down_proj",
              {hidden, inner.value},
              megatron + ".linear_fc2",
              "",
              Split::columns,
              inner},
             bias);
}

}  // namespace

Block embedding(const Config& config) {
  const Size vocabulary = config.size("vocab_size");
  return {.rows = {{kEmbedding,
                    {vocabulary.value, hidden_size(config)},
                    "embedding.word_embeddings.weight",
                    "",
                    Split::vocabulary,
                    vocabulary}},
          .place = Place::first_stage};
}

Block head(const Config& config) {
  const Size vocabulary = config.size("vocab_size");
  const std::int64_t hidden = hidden_size(config);
  return {.rows = {{"model.norm.weight", {hidden}, "decoder.final_layernorm.weight"},
                   {.name = "lm_head.weight",
                    .shape = {vocabulary.value, hidden},
                    .megatron = "output_layer.weight",
                    .split = Split::vocabulary,
                    .units = vocabulary,
                    .tied_to = config.flag("tie_word_embeddings") ? kEmbedding : ""}},
          .place = Place::last_stage};
}

Block attention(const Config& config, const Attention& options) {
  const std::int64_t hidden = hidden_size(config);
  const Size heads = config.size("num_attention_heads");
  const Size kv_heads = config.size("num_key_value_heads", heads);
  const std::int64_t head_dim = config.size("head_dim", {hidden / heads.value}).value;
  if (head_dim == 0) {
    config.refuse(text(heads, " is above hidden_size (", hidden, "), and there is no head_dim"));
  }
  if (heads.value % kv_heads.value != 0) {
    config.refuse(text(kv_heads, " must divide ", heads));
  }

  Rows rows{{"input_layernorm.weight", {hidden}, "self_attention.linear_qkv.layer_norm_weight"}};
  const auto add_to_qkv = [&](const char* name, Split split, const Size& units,
                              bool gated = false) {
    add_linear(rows,
               {.name = name,
                .shape = {units.value * head_dim * (gated ? 2 : 1), hidden},
                .megatron = "self_attention.linear_qkv",
                .vllm = "self_attn.qkv_proj",
                .split = split,
                .units = units,
                .gated = gated},
               options.qkv_bias);
  };
  add_to_qkv("self_attn.q_proj", Split::rows, heads, options.output_gate);
  add_to_qkv("self_attn.k_proj", Split::kv_heads, kv_heads);
  add_to_qkv("self_attn.v_proj", Split::kv_heads, kv_heads);
  if (options.qk_norm) {
    rows.push_back({"self_attn.q_norm.weight", {head_dim}, "self_attention.q_layernorm.weight"});
    rows.push_back({"self_attn.k_norm.weight", {head_dim}, "self_attention.k_layernorm.weight"});
  }
  add_linear(rows,
             {"self_attn.o_proj",
              {hidden, heads.value * head_dim},
              "self_attention.linear_proj",
              "",
              Split::columns,
              heads},
             options.output_bias);
  return {std::move(rows)};
}

Block latent_attention(const Config& config) {
  const std::int64_t hidden = hidden_size(config);
  const Size heads = config.size("num_attention_heads");
  const std::int64_t q_rank = config.size("q_lora_rank", {}).value;
  const std::int64_t kv_rank = config.size("kv_lora_rank").value;
  const std::int64_t rope = config.size("qk_rope_head_dim").value;
  const std::int64_t nope = config.size("qk_nope_head_dim").value;
  const std::int64_t value = config.size("v_head_dim").value;
  const std::int64_t queries = heads.value * (nope + rope);
  const bool bias = config.flag("attention_bias");
  const std::string fused = q_rank > 0 ? "self_attn.fused_qkv_a_proj" : "";

  Rows rows{{"input_layernorm.weight", {hidden}, "input_layernorm.weight"}};
  if (q_rank > 0) {
    add_linear(rows,
               {"self_attn.q_a_proj", {q_rank, hidden}, "self_attention.linear_q_down_proj", fused},
               bias);
    rows.push_back({"self_attn.q_a_layernorm.weight",
                    {q_rank},
                    "self_attention.linear_q_up_proj.layer_norm_weight"});
    add_linear(rows, {"self_attn.q_b_proj",
                      {queries, q_rank},
                      "self_attention.linear_q_up_proj",
                      "",
                      Split::rows,
                      heads});
  } else {
    add_linear(rows, {"self_attn.q_proj",
                      {queries, hidden},
                      "self_attention.linear_q_proj",
                      "",
                      Split::rows,
                      heads});
  }
  add_linear(rows,
             {"self_attn.kv_a_proj_with_mqa",
              {kv_rank + rope, hidden},
              "self_attention.linear_kv_down_proj",
              fused},
             bias);
  rows.push_back({"self_attn.kv_a_layernorm.weight",
                  {kv_rank},
                  "self_attention.linear_kv_up_proj.layer_norm_weight"});
  add_linear(rows, {"self_attn.kv_b_proj",
                    {heads.value * (nope + value), kv_rank},
                    "self_attention.linear_kv_up_proj",
                    "",
                    Split::rows,
                    heads,
                    Role::latent_up});
  rows.back().head = {.key_rows = nope, .value_rows = value};
  add_linear(rows,
             {"self_attn.o_proj",
              {hidden, heads.value * value},
              "self_attention.linear_proj",
              "",
              Split::columns,
              heads},
             bias);
  return {std::move(rows)};
}

Block gated_delta_net(const Config& config, bool quantised) {
  const std::int64_t hidden = hidden_size(config);
  const Size key_heads = config.size("linear_num_key_heads");
  const Size value_heads = config.size("linear_num_value_heads");
  if (value_heads.value % key_heads.value != 0) {
    config.refuse(text(key_heads, " must divide ", value_heads));
  }
  const std::int64_t value_head_dim = config.size("linear_value_head_dim").value;
  const std::int64_t keys = key_heads.value * config.size("linear_key_head_dim").value;
  const std::int64_t values = value_heads.value * value_head_dim;
  const std::int64_t channels = keys + keys + values;

  Rows rows{{"input_layernorm.weight", {hidden}, "self_attention.in_proj.layer_norm_weight"}};
  add_linear(rows, {.name = "linear_attn.in_proj_qkv",
                    .shape = {channels, hidden},
                    .megatron = "self_attention.in_proj",
                    .vllm = "linear_attn.in_proj_qkvz",
                    .split = Split::rows,
                    .units = key_heads,
                    .segments = {keys, keys, values}});
  add_linear(rows, {"linear_attn.in_proj_z",
                    {values, hidden},
                    "self_attention.in_proj",
                    "linear_attn.in_proj_qkvz",
                    Split::rows,
                    value_heads});
  // These have one row for each head, which is too few to quantise.
  for (const char* name : {"linear_attn.in_proj_b.weight", "linear_attn.in_proj_a.weight"}) {
    rows.push_back(
        {name,
         {value_heads.value, hidden},
         quantised ? "self_attention.in_proj_ba.weight" : "self_attention.in_proj.weight",
         "linear_attn.in_proj_ba.weight",
         Split::rows,
         value_heads});
  }
  rows.push_back({.name = "linear_attn.conv1d.weight",
                  .shape = {channels, 1, config.size("linear_conv_kernel_dim").value},
                  .megatron = "self_attention.conv1d.weight",
                  .split = Split::rows,
                  .units = key_heads,
                  .segments = {keys, keys, values}});
  for (const char* name : {"dt_bias", "A_log"}) {
    rows.push_back({text("linear_attn.", name),
                    {value_heads.value},
                    text("self_attention.", name),
                    "",
                    Split::rows,
                    value_heads});
  }
  rows.push_back({"linear_attn.norm.weight", {value_head_dim}, "self_attention.out_norm.weight"});
  add_linear(rows, {"linear_attn.out_proj",
                    {hidden, values},
                    "self_attention.out_proj",
                    "",
                    Split::columns,
                    value_heads});
  return {std::move(rows)};
}

Block dense_mlp(const Config& config, bool bias) {
  const std::int64_t hidden = hidden_size(config);
  Rows rows{{"post_attention_layernorm.weight", {hidden}, "mlp.linear_fc1.layer_norm_weight"}};
  add_gated_mlp(rows, "mlp", "mlp", hidden, config.size("intermediate_size"), bias);
  return {std::move(rows)};
}

Block experts(const Config& config, const Experts& options) {
  const std::int64_t hidden = hidden_size(config);
  const std::int64_t count = options.count.value;
  const Size& inner = options.intermediate;
  const std::string& module = options.module;

  Rows rows{{"post_attention_layernorm.weight", {hidden}, "pre_mlp_layernorm.weight"},
            {module + ".gate.weight", {count, hidden}, "mlp.router.weight"}};
  if (options.router_bias) {
    rows.push_back({.name = module + ".gate.e_score_correction_bias",
                    .shape = {count},
                    .megatron = "mlp.router.expert_bias",
                    .float32 = true});
  }
  for (const std::string& half : {options.gate, options.up}) {
    rows.push_back({text(module, ".experts.{}.", half, ".weight"),
                    {inner.value, hidden},
                    "mlp.experts.linear_fc1.weight{}",
                    module + ".experts.w13_weight",
                    Split::rows,
                    inner,
                    Role::experts_gate_up});
  }
  rows.push_back({text(module, ".experts.{}.", options.down, ".weight"),
                  {hidden, inner.value},
                  "mlp.experts.linear_fc2.weight{}",
                  module + ".experts.w2_weight",
                  Split::columns,
                  inner,
                  Role::experts_down});
  // With no shared experts these rows are empty, and transformers stores them all the same.
  const std::string shared = text(module, '.', options.shared);
  Rows shared_rows;
  add_gated_mlp(shared_rows, shared, "mlp.shared_experts", hidden, options.shared_intermediate,
                false);
  for (Row& row : shared_rows) {
    row.shared_expert = true;
    rows.push_back(std::move(row));
  }
  if (options.shared_gate) {
    rows.push_back({shared + "_gate.weight", {1, hidden}, "mlp.shared_experts.gate_weight"});
  }
  return {.rows = std::move(rows), .experts = options.count};
}

}  // namespace weightcast::blocks
