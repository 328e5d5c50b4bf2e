// The policy: one layer shaped like DeepSeek-V3's, whose forward pass both sides share.
#pragma once

#include <ATen/TensorOperators.h>
#include <ATen/core/Tensor.h>

#include <cstdint>
#include <functional>
#include <map>
#include <string>

#include "group.hpp"
#include "weightcast/model.hpp"

namespace rl {

inline constexpr std::int64_t kVocabulary = 10;  ///< the digits
inline constexpr std::int64_t kExperts = 4;

[[nodiscard]] weightcast::Model model();

/// Whole FP32 tensors, under the names that a Hugging Face checkpoint gives them.
using Checkpoint = std::map<std::string, at::Tensor>;

[[nodiscard]] Checkpoint random_checkpoint(std::uint64_t seed);

/// All that the forward pass knows of the memory that it computes on.
struct Weights {
  /// The values of this rank's part of a weight, in FP32, by vLLM's name.
  std::function<at::Tensor(const std::string& name)> read;
  /// Attention reads `W_UK_T` and `W_UV`, and never `kv_b_proj`.
  bool absorbed = false;
  /// The ranks that share out the heads, the vocabulary and the inside of each expert.
  Group ranks = Group();
};

/// From tokens [batch, length] to the next token's log-probabilities [batch, length, vocabulary].
[[nodiscard]] at::Tensor forward(const Weights& weights, const at::Tensor& tokens);

}  // namespace rl
