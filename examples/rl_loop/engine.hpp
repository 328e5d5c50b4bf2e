// The rollout side, which computes on the runtime tensors in whatever layout they have.
#pragma once

#include <ATen/core/Generator.h>

#include <string>
#include <vector>

#include "policy.hpp"
#include "weightcast/gate.hpp"
#include "weightcast/layout.hpp"

namespace rl {

/// Reads the parameters' runtime tensors anew at each use, by the formulas of docs/layouts.md, as
/// kernels would. It never asks a layout to restore them. `layout` is the list that made them.
[[nodiscard]] Weights runtime_weights(const std::vector<weightcast::Parameter>& parameters,
                                      std::string layout, Group ranks);

/// Samples until each row of `tokens` has `length`, passing the gate once for each token. The ranks
/// of an engine need equal generators.
[[nodiscard]] at::Tensor generate(const Weights& weights, const weightcast::Gate& gate,
                                  at::Tensor tokens, std::int64_t length,
                                  const at::Generator& random);

}  // namespace rl
