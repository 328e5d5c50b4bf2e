// Checks on layouts' canonical tensors. Errors are UsageErrors that give the tensor and the
// numbers.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "plan/encoding.hpp"
#include "weightcast/tensor.hpp"

namespace weightcast::layouts {

using plan::Block;
using plan::columns_of;
using plan::divide_up;
using plan::in_blocks;
using plan::rows_of;

/// Throws unless `spec` is a matrix or a stack of them, and not empty.
void check_matrices(const TensorSpec& spec, std::string_view layout);

/// The only tensor in `canonical`, which must hold float32, bfloat16 or float16 matrices.
const LocalTensor& unquantised_weight(const std::vector<LocalTensor>& canonical,
                                      std::string_view layout);

/// Throws unless each block of `local` is a whole block of one checkpoint tensor, counted from that
/// tensor's origin. `blocks` names them in the message.
void check_uncut(const LocalTensor& local, Block block, std::string_view blocks);

/// An element of `local`, by the checkpoint's name and index: `mlp.up_proj.weight[3, 70]`.
[[nodiscard]] std::string name_element(const LocalTensor& local, const Shape& index);

}  // namespace weightcast::layouts
