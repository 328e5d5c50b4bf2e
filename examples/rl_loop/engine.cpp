#include "engine.hpp"

#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>

#include <algorithm>
#include <cctype>
#include <map>
#include <utility>

namespace rl {
namespace {

/// Gives each scale to the `count` elements that it covers along `dim`.
at::Tensor spread(const at::Tensor& scales, std::int64_t dim, std::int64_t count) {
  return scales.repeat_interleave(count, dim);
}

/// FP8, with a scale for each block of 128 by 128. The last blocks may be short.
at::Tensor from_fp8_blocks(const at::Tensor& codes, const at::Tensor& scales) {
  const at::Tensor each = spread(spread(scales, -1, 128), -2, 128);
  return codes.to(at::kFloat) * each.narrow(-2, 0, codes.size(-2)).narrow(-1, 0, codes.size(-1));
}

/// FP8, with a scale for each row or for each matrix.
at::Tensor from_fp8(const at::Tensor& codes, const at::Tensor& scales) {
  const bool one_per_expert = scales.dim() == 1 && codes.dim() == 3;
  return codes.to(at::kFloat) * (one_per_expert ? scales.view({-1, 1, 1}) : scales);
}

/// Eight columns to a word, from its lowest four bits up, with a scale for every 32 columns.
at::Tensor from_int4(const at::Tensor& words, const at::Tensor& scales) {
  const at::Tensor shifts = at::arange(0, 32, 4, at::kInt);
  const at::Tensor codes = words.unsqueeze(-1).bitwise_right_shift(shifts).bitwise_and(15);
  return (codes.flatten(-2) - 8) * spread(scales.to(at::kFloat), -1, 32);
}

/// FlashInfer's [experts, columns / 64, rows, 64]. Rows are shuffled in groups of 32, and before
/// that those of `w13` were interleaved: up 0, gate 0, up 1, gate 1.
at::Tensor from_flashinfer(const at::Tensor& blocks, bool is_w13) {
  const std::int64_t rows = blocks.size(2);
  at::Tensor origins = at::arange(rows);
  if (is_w13) {
    origins = origins.view({2, -1}).flip(0).t().flatten();
  }
  origins = origins.view({-1, 8, 4}).mT().flatten();
  return blocks.transpose(1, 2).flatten(2).index_select(1, origins.argsort()).to(at::kFloat);
}

struct Reader {
  std::map<std::string, at::Tensor> tensors;
  bool transposed = false;

  /// Transposed experts differ only in their strides.
  [[nodiscard]] at::Tensor stored(const std::string& name) const {
    const at::Tensor& tensor = tensors.at(name);
    const bool of_experts = name.find(".experts.") != std::string::npos;
    return transposed && of_experts && tensor.dim() == 3 ? tensor.mT() : tensor;
  }

  at::Tensor operator()(const std::string& name) const {
    if (tensors.contains(name + "_packed")) {
      return from_int4(stored(name + "_packed"), stored(name + "_scale"));
    }
    const at::Tensor weight = stored(name);
    if (tensors.contains(name + "_scale_inv")) {
      return from_fp8_blocks(weight, stored(name + "_scale_inv"));
    }
    if (tensors.contains(name + "_scale")) {
      return from_fp8(weight, stored(name + "_scale"));
    }
    if (weight.dim() == 4) {
      return from_flashinfer(weight, name.ends_with("w13_weight"));
    }
    return weight.to(at::kFloat);
  }
};

}  // namespace

Weights runtime_weights(const std::vector<weightcast::Parameter>& parameters, std::string layout,
                        Group ranks) {
  // Names and shapes reveal every layout but one: a square matrix looks the same transposed.
  std::ranges::transform(layout, layout.begin(), [](unsigned char c) { return std::tolower(c); });
  Reader reader{.tensors = {}, .transposed = layout.find("transposed") != std::string::npos};
  bool absorbed = false;
  for (const weightcast::Parameter& parameter : parameters) {
    const auto specs = parameter.layout->runtime_specs(parameter.canonical);
    for (std::size_t i = 0; i < specs.size(); ++i) {
      reader.tensors[specs[i].name] = parameter.runtime[i];
      absorbed |= specs[i].name.ends_with("W_UK_T");
    }
  }
  return {.read = std::move(reader), .absorbed = absorbed, .ranks = ranks};
}

at::Tensor generate(const Weights& weights, const weightcast::Gate& gate, at::Tensor tokens,
                    std::int64_t length, const at::Generator& random) {
  while (tokens.size(1) < length) {
    const auto step = gate.enter();  // no weight changes while this lives
    const at::Tensor odds = forward(weights, tokens).select(1, -1).exp();
    tokens = at::cat({tokens, odds.multinomial(1, false, random)}, 1);
  }
  return tokens;
}

}  // namespace rl
