// The arithmetic of every quantisation format. docs/layouts.md gives the formulas.
#pragma once

#include "plan/encoding.hpp"
#include "weightcast/layout.hpp"

namespace weightcast::layouts {

/// The quantisation of `int4_layout()`.
inline constexpr Quantisation kSlimeInt4{Quantisation::Format::int4, plan::kInt4Group,
                                         Quantisation::Convention::slime};

/// Writes one output of `weight`, a matrix or a stack of them, to `to`, which has the coding's
/// dtype and the shape `in_blocks(weight.sizes(), coding.step())`. The weight is whole blocks in
/// the encoding's dtype. Both tensors are on one device, and may have any strides.
///
/// If the quantisation `needs_largest()`, `largest` holds the largest magnitude of the whole
/// tensor from which the weight was cut: float32 on any device, with one element, or one for each
/// matrix. An output that `is_per_matrix()` then reads no element of the weight. If `largest` is
/// undefined, the weight is taken to be whole. With one scale for each row, `largest` may likewise
/// have an element for each row of the weight, which may then hold any columns of those rows.
///
/// Making any output but the values waits for a GPU, and gives false if an element of the weight
/// or of `largest` is not finite.
[[nodiscard]] bool quantise(plan::Coding coding, const at::Tensor& weight, const at::Tensor& to,
                            const at::Tensor& largest = {});

/// `quantise` for all outputs at once, with the shapes that `Quantisation::outputs` gives. It waits
/// for a GPU once.
[[nodiscard]] bool quantise_all(const plan::Encoding& encoding, const at::Tensor& weight,
                                Tensors outputs, const at::Tensor& largest = {});

/// The largest magnitude in each matrix of `weight`, as float32 [E] on its device, or [1] for a
/// lone matrix. It is not finite if an element is not.
[[nodiscard]] at::Tensor largest_of_each(const at::Tensor& weight);

}  // namespace weightcast::layouts
