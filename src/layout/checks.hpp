// What layouts ask of their canonical tensors. Errors are UsageErrors with the tensor and numbers.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "weightcast/tensor.hpp"

namespace weightcast::layouts {

/// The elements of a matrix that belong together, such as those with one scale.
struct Block {
  std::int64_t rows = 1;
  std::int64_t columns = 1;
};

[[nodiscard]] constexpr std::int64_t divide_up(std::int64_t count, std::int64_t step) {
  return (count + step - 1) / step;
}

/// Of a matrix, or of each in a stack.
[[nodiscard]] inline std::int64_t rows_of(const Shape& shape) { return shape[shape.size() - 2]; }
[[nodiscard]] inline std::int64_t columns_of(const Shape& shape) { return shape[shape.size() - 1]; }

/// `shape` with one element for each block, ragged ones included.
[[nodiscard]] Shape in_blocks(Shape shape, Block block);

/// bfloat16, float16 or float32.
[[nodiscard]] bool is_wide_float(DType dtype);

/// Throws unless `spec` is a matrix or a stack of them, and not empty.
void check_matrices(const TensorSpec& spec, std::string_view layout);

/// The only tensor in `canonical`, which holds matrices of wide floats.
const LocalTensor& unquantised_weight(const std::vector<LocalTensor>& canonical,
                                      std::string_view layout);

/// Throws unless each block of `local` is a whole block of one checkpoint tensor, counted from that
/// tensor's origin. `blocks` names them in the message.
void check_uncut(const LocalTensor& local, Block block, std::string_view blocks);

/// An element of `local`, by the checkpoint's name and index: `mlp.up_proj.weight[3, 70]`.
[[nodiscard]] std::string name_element(const LocalTensor& local, const Shape& index);

}  // namespace weightcast::layouts
