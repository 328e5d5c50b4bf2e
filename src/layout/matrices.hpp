// What the ATen forms share. They see every weight as a stack of matrices, [E, N, K].
#pragma once

#include <cstdint>
#include <vector>

#include "layout/checks.hpp"
#include "weightcast/layout.hpp"

namespace weightcast::layouts {

/// A view in which a lone matrix is a stack of one.
[[nodiscard]] at::Tensor stacked(const at::Tensor& tensor);

/// Whole rows of a stack: few enough that temporaries of their size do not matter.
struct Slab {
  std::int64_t first_matrix = 0;
  std::int64_t matrices = 0;
  std::int64_t first_row = 0;
  std::int64_t rows = 0;

  /// The slab's view of a stack that has one row for every `row_step` of the weight's.
  [[nodiscard]] at::Tensor of(const at::Tensor& stack, std::int64_t row_step = 1) const;
};

/// Slabs that cover `stack` in order, each starting at a multiple of `row_step`.
[[nodiscard]] std::vector<Slab> slabs(const at::Tensor& stack, std::int64_t row_step = 1);

/// A contiguous float32 copy, to work on in place: with several temporaries alive at once, malloc
/// gives their pages back after every slab.
[[nodiscard]] at::Tensor widened(const at::Tensor& tensor);

/// `to.copy_(from)`, which is quick on the host even if one of them is a transposed view.
void copy_matrices(const at::Tensor& to, const at::Tensor& from);

/// Throws UsageError for the first NaN or infinity in `weight`, which holds `local`.
[[noreturn]] void refuse_non_finite(const LocalTensor& local, const at::Tensor& weight);

}  // namespace weightcast::layouts
