#include "layout/matrices.hpp"

#include <ATen/ops/constant_pad_nd.h>

#include <algorithm>

#include "base/text.hpp"
#include "layout/host.hpp"
#include "weightcast/error.hpp"

namespace weightcast::layouts {
namespace {

// Temporaries should stay in the host's caches. On a GPU, each operator should outlast its launch.
constexpr std::int64_t kHostSlabElements = std::int64_t{1} << 19U;
constexpr std::int64_t kGpuSlabElements = std::int64_t{1} << 24U;

}  // namespace

at::Tensor stacked(const at::Tensor& tensor) {
  return tensor.dim() == 2 ? tensor.unsqueeze(0) : tensor;
}

at::Tensor Slab::of(const at::Tensor& stack, std::int64_t row_step) const {
  return stack.narrow(0, first_matrix, matrices)
      .narrow(1, first_row / row_step, divide_up(rows, row_step));
}

std::int64_t slab_rows(at::Device device, std::int64_t columns, std::int64_t row_step) {
  const std::int64_t most = device.is_cpu() ? kHostSlabElements : kGpuSlabElements;
  return divide_up(most, row_step * columns) * row_step;
}

std::vector<Slab> slabs(const at::Tensor& stack, std::int64_t row_step, std::int64_t thinning) {
  const std::int64_t rows = slab_rows(stack.device(), stack.size(2), row_step) * thinning;
  const std::int64_t matrices = divide_up(rows, divide_up(stack.size(1), row_step) * row_step);
  std::vector<Slab> all;
  for (std::int64_t matrix = 0; matrix < stack.size(0); matrix += matrices) {
    for (std::int64_t row = 0; row < stack.size(1); row += rows) {
      all.push_back({matrix, std::min(matrices, stack.size(0) - matrix), row,
                     std::min(rows, stack.size(1) - row)});
    }
  }
  return all;
}

at::Tensor widened(const at::Tensor& tensor) {
  return tensor.new_empty(tensor.sizes(), at::kFloat).copy_(tensor);
}

at::Tensor split_into_blocks(at::Tensor stack, Block block) {
  block = {std::min(block.rows, stack.size(1)), std::min(block.columns, stack.size(2))};
  const std::int64_t below = (block.rows - (stack.size(1) % block.rows)) % block.rows;
  const std::int64_t right = (block.columns - (stack.size(2) % block.columns)) % block.columns;
  if (below > 0 || right > 0) {
    stack = at::constant_pad_nd(stack, {0, right, 0, below});
  }
  return stack.unflatten(2, {-1, block.columns}).unflatten(1, {-1, block.rows});
}

at::Tensor largest_magnitudes(const at::Tensor& weight, Block block) {
  at::Tensor largest = weight.new_empty(in_blocks(weight.sizes(), block), at::kFloat);
  if (host::find_largest(weight, block, largest)) {
    return largest;
  }
  for (const Slab& slab : slabs(weight, block.rows)) {
    const at::Tensor blocks = split_into_blocks(widened(slab.of(weight)), block);
    slab.of(largest, block.rows).copy_(blocks.abs_().amax({2, 4}));
  }
  return largest;
}

bool are_finite(const at::Tensor& largest) { return largest.max().isfinite().item<bool>(); }

void copy_matrices(const at::Tensor& to, const at::Tensor& from) {
  if (host::copy_transposed(stacked(to), stacked(from))) {
    return;
  }
  if (!to.is_cpu() || to.dim() != 3 || to.stride(2) == from.stride(2)) {
    to.copy_(from);
    return;
  }
  // On the host, ATen transposes in tiles only from one matrix into a contiguous one.
  const bool flip = to.stride(1) == 1;
  for (std::int64_t matrix = 0; matrix < to.size(0); ++matrix) {
    (flip ? to[matrix].t() : to[matrix]).copy_(flip ? from[matrix].t() : from[matrix]);
  }
}

void refuse_element(const LocalTensor& local, const Shape& index, bool is_nan) {
  throw UsageError(text(name_element(local, index), " is ", is_nan ? "NaN" : "infinite", " in ",
                        local.spec.dtype, ", which cannot be quantised; send finite weights"));
}

void refuse_non_finite(const LocalTensor& local, const at::Tensor& weight, const Shape& corner) {
  const at::Tensor stack = stacked(weight);
  for (const Slab& slab : slabs(stack)) {
    const at::Tensor bad = slab.of(stack).isfinite().logical_not_();
    if (!bad.any().item<bool>()) {
      continue;
    }
    const auto first = bad.view(at::kByte).argmax().item<std::int64_t>();
    const std::int64_t matrix = slab.first_matrix + (first / stack.size(2) / slab.rows);
    const std::int64_t row = slab.first_row + (first / stack.size(2) % slab.rows);
    const std::int64_t column = first % stack.size(2);
    Shape index = weight.dim() == 2 ? Shape{row, column} : Shape{matrix, row, column};
    for (std::size_t dim = 0; dim < corner.size(); ++dim) {
      index[dim] += corner[dim];
    }
    refuse_element(local, index, stack[matrix][row][column].isnan().item<bool>());
  }
  throw UsageError(text(local.spec.name, " changed while it was being quantised"));
}

}  // namespace weightcast::layouts
