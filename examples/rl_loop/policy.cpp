#include "policy.hpp"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/embedding.h>
#include <ATen/ops/linear.h>
#include <ATen/ops/ones.h>
#include <ATen/ops/polar.h>
#include <ATen/ops/randn.h>
#include <ATen/ops/silu.h>
#include <ATen/ops/view_as_complex.h>
#include <ATen/ops/view_as_real.h>

#include <cmath>

namespace rl {
namespace {

// At tp=2, each cut falls on a multiple of 128, so every layout takes this model.
constexpr const char* kConfig = R"({
  "model_type": "deepseek_v3", "torch_dtype": "bfloat16",
  "vocab_size": 10, "hidden_size": 256, "num_hidden_layers": 1,
  "num_attention_heads": 4, "q_lora_rank": null, "kv_lora_rank": 128,
  "qk_nope_head_dim": 64, "qk_rope_head_dim": 64, "v_head_dim": 64,
  "first_k_dense_replace": 0, "intermediate_size": 256,
  "n_routed_experts": 4, "n_shared_experts": 1, "moe_intermediate_size": 256
})";
constexpr std::int64_t kLatent = 128;  // kv_lora_rank
constexpr std::int64_t kHead = 64;     // each of the three head sizes
constexpr std::int64_t kExpertsPerToken = 2;

at::Tensor rms_norm(const at::Tensor& x, const at::Tensor& weight) {
  return x * (x.square().mean(-1, true) + 1e-6).rsqrt() * weight;
}

/// The two halves of every head, each as [batch, heads, length, kHead].
std::vector<at::Tensor> split_heads(const at::Tensor& x) {
  return x.unflatten(-1, {-1, 2 * kHead}).transpose(1, 2).chunk(2, -1);
}

/// Rotary position embedding.
at::Tensor rotate(const at::Tensor& x) {
  const at::Tensor speeds = (at::arange(0, kHead, 2) * (-std::log(1e4) / kHead)).exp();
  const at::Tensor angles = at::arange(x.size(-2)).outer(speeds);
  const at::Tensor pairs = at::view_as_complex(x.unflatten(-1, {-1, 2}));
  return at::view_as_real(pairs * at::polar(at::ones({1}), angles)).flatten(-2);
}

/// Multi-head latent attention, over this rank's heads.
at::Tensor attention(const Weights& weights, const std::string& module, const at::Tensor& x) {
  const auto read = [&](const char* name) { return weights.read(module + name); };
  const auto queries = split_heads(at::linear(x, read("q_proj.weight")));
  const auto shared = at::linear(x, read("kv_a_proj_with_mqa.weight"))
                          .unsqueeze(1)
                          .split_with_sizes({kLatent, kHead}, -1);
  const at::Tensor latent = rms_norm(shared[0], read("kv_a_layernorm.weight"));
  const at::Tensor by_position = rotate(queries[1]).matmul(rotate(shared[1]).mT());
  const at::Tensor future = at::ones({x.size(1), x.size(1)}, at::kBool).triu(1);
  const auto attend = [&](const at::Tensor& by_content) {
    const at::Tensor scores = (by_content + by_position) / std::sqrt(2.0 * kHead);
    return scores.masked_fill(future, -INFINITY).softmax(-1);
  };

  at::Tensor heads;
  if (weights.absorbed) {  // keys and values are never formed
    const at::Tensor shares = attend(queries[0].matmul(read("W_UK_T")).matmul(latent.mT()));
    heads = shares.matmul(latent).matmul(read("W_UV"));
  } else {
    const auto keys_values = split_heads(at::linear(latent.squeeze(1), read("kv_b_proj.weight")));
    heads = attend(queries[0].matmul(keys_values[0].mT())).matmul(keys_values[1]);
  }
  return at::linear(heads.transpose(1, 2).flatten(2), read("o_proj.weight"));
}

at::Tensor gated_mlp(const at::Tensor& x, const at::Tensor& gate_up, const at::Tensor& down) {
  const auto halves = at::linear(x, gate_up).chunk(2, -1);
  return at::linear(at::silu(halves[0]) * halves[1], down);
}

/// A shared expert, and the routed ones that each token picks.
at::Tensor experts(const Weights& weights, const std::string& module, const at::Tensor& x) {
  const auto read = [&](const char* name) { return weights.read(module + name); };
  const at::Tensor scores = at::linear(x, read("gate.weight")).sigmoid();
  const at::Tensor picks =
      std::get<1>((scores + read("gate.e_score_correction_bias")).topk(kExpertsPerToken));
  const at::Tensor shares = scores / scores.gather(-1, picks).sum(-1, true);

  at::Tensor y = gated_mlp(x, read("shared_experts.gate_up_proj.weight"),
                           read("shared_experts.down_proj.weight"));
  const auto w13 = read("experts.w13_weight").unbind();
  const auto w2 = read("experts.w2_weight").unbind();
  for (std::int64_t e = 0; e < kExperts; ++e) {
    const at::Tensor picked = (picks == e).any(-1);
    const at::Tensor share = shares.narrow(-1, e, 1).index({picked});
    y = y.index_put({picked}, share * gated_mlp(x.index({picked}), w13[e], w2[e]), true);
  }
  return y;
}

}  // namespace

weightcast::Model model() { return weightcast::Model::parse(kConfig); }

Checkpoint random_checkpoint(std::uint64_t seed) {
  const at::Generator random = at::detail::createCPUGenerator(seed);
  const weightcast::Model policy = model();
  Checkpoint checkpoint;
  for (const auto& [name, dtype, shape] : policy.tensors()) {
    checkpoint[name] =
        shape.size() == 1 ? at::ones(shape) : at::randn(shape, random) / std::sqrt(shape[1]);
  }
  return checkpoint;
}

at::Tensor forward(const Weights& weights, const at::Tensor& tokens) {
  const std::string layer = "model.layers.0.";
  const Group& ranks = weights.ranks;
  // The vocabulary is tiny, so each rank takes the whole table, less its padding.
  const auto table = [&](const char* name) {
    return ranks.gather(weights.read(name)).narrow(0, 0, kVocabulary);
  };
  at::Tensor x = at::embedding(table("model.embed_tokens.weight"), tokens);
  const auto normed = [&](const std::string& name) { return rms_norm(x, weights.read(name)); };
  const auto add = [&](const auto& block, const char* norm, const char* module) {
    x = x + ranks.sum(block(weights, layer + module, normed(layer + norm)));
  };
  add(attention, "input_layernorm.weight", "self_attn.");
  add(experts, "post_attention_layernorm.weight", "mlp.");
  return at::linear(normed("model.norm.weight"), table("lm_head.weight")).log_softmax(-1);
}

}  // namespace rl
