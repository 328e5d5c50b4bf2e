// The fused tensors of one kind of layer, as Megatron and vLLM each hold them.
#pragma once

#include <cstddef>
#include <vector>

#include "model/fusion.hpp"

namespace weightcast::model {

/// What one kind of layer holds, or one end of the model, fused as each side fuses it.
struct Pattern {
  std::vector<Fusion> megatron;
  std::vector<Fusion> vllm;

  /// Throws UsageError if the row is malformed, or does not fit those that it is fused with.
  void add(const FusedRow& member);
};

}  // namespace weightcast::model
