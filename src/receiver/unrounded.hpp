// An engine keeps a few tensors in float32, such as decay rates and router biases, because rounding
// them changes what the model computes. A trainer that casts all of its tensors must not round
// those.
#pragma once

#include <string>
#include <unordered_map>
#include <vector>

#include "plan/manifest.hpp"
#include "weightcast/layout.hpp"

namespace weightcast::receiver {

/// The tensors that a trainer rounds as it sends them, each with the dtype that it declares.
using Rounded = std::unordered_map<std::string, DType>;

void add_rounded(const plan::Manifest& trainer, Rounded& rounded);

/// Whether the rank keeps any floats in fewer than 32 bits. If it keeps none, a cast on the trainer
/// can only be meant to save bandwidth.
[[nodiscard]] bool has_narrow_floats(const std::vector<Parameter>& parameters);

}  // namespace weightcast::receiver
