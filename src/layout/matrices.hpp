// Helpers for the layouts' ATen implementations. They see every weight as a stack of matrices, [E,
// N, K].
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

/// The most rows in a slab: a multiple of `row_step`.
[[nodiscard]] std::int64_t slab_rows(at::Device device, std::int64_t columns,
                                     std::int64_t row_step);

/// Slabs that cover `stack` in order, each starting at a multiple of `row_step`. They are larger if
/// a temporary has only one element for every `thinning` of the stack's.
[[nodiscard]] std::vector<Slab> slabs(const at::Tensor& stack, std::int64_t row_step = 1,
                                      std::int64_t thinning = 1);

/// A contiguous float32 copy, to work on in place: with several temporaries alive at once, malloc
/// gives their pages back after every slab.
[[nodiscard]] at::Tensor widened(const at::Tensor& tensor);

/// [E, N, K] as [E, blocks down, rows, blocks across, columns], with zeros beyond the edges.
[[nodiscard]] at::Tensor split_into_blocks(at::Tensor stack, Block block);

/// The largest magnitude in each block, in float32. It is not finite if an element is not.
[[nodiscard]] at::Tensor largest_magnitudes(const at::Tensor& weight, Block block);

/// Whether all of `largest` is finite. It synchronises with the GPU.
[[nodiscard]] bool are_finite(const at::Tensor& largest);

/// `to.copy_(from)`, which is quick on the host even if one of them is a transposed view.
void copy_matrices(const at::Tensor& to, const at::Tensor& from);

/// Throws UsageError for an element of `local` that is a NaN, or else infinite.
[[noreturn]] void refuse_element(const LocalTensor& local, const Shape& index, bool is_nan);
/// Throws UsageError for the first NaN or infinity in `weight`, which holds `local`, or a box of it
/// that starts at `corner`.
[[noreturn]] void refuse_non_finite(const LocalTensor& local, const at::Tensor& weight,
                                    const Shape& corner = {});

}  // namespace weightcast::layouts
