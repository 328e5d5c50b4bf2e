// transformers 5 keeps a layer's experts in two tensors, and can save them so.
#pragma once

#include <vector>

#include "checkpoint/folder.hpp"

namespace weightcast::checkpoint {

/// Replaces `mlp.experts.gate_up_proj` [E, 2I, H] and `mlp.experts.down_proj` [E, H, I] with each
/// expert's matrices, which are contiguous within them, in layers where `expected` has those.
/// Their FP8 block scales are split likewise.
[[nodiscard]] std::vector<StoredTensor> split_fused_experts(
    std::vector<StoredTensor> stored, const std::vector<TensorSpec>& expected);

}  // namespace weightcast::checkpoint
