// The layouts that engines use. docs/layouts.md gives their formulas.
//
// A weight is a matrix [N, K] or a stack of experts [E, N, K]. Each layout works on any device and
// with any strides, and its `runtime_specs` throws UsageError for a tensor that it cannot take.
#pragma once

#include <cstdint>
#include <memory>
#include <string_view>

#include "weightcast/layout.hpp"
#include "weightcast/quantisation.hpp"

namespace weightcast {

/// The rule for a comma-separated list of built-in names, in any order. It goes by
/// `LocalTensor::role`. Throws UsageError for an unknown name, or a pair that has no meaning.
///
///     plain  transposed  flashinfer  mla
///     fp8-block  fp8-channel  fp8-tensor  int8  int4  mxfp8  mxfp4  nvfp4
///     ue8m0  modelopt  torchao
///
/// Blocks are counted from the origin of each checkpoint tensor. `transposed` also transposes the
/// experts' scales, but not `[E]` scales or `_shape`. Under `mla`, `kv_b_proj` is not quantised.
[[nodiscard]] LayoutRule layout_rule(std::string_view names);

/// Quantises bfloat16, float16 or float32. The runtime tensors are `quantisation.outputs(weight)`,
/// and for INT4 also `_shape` [.., 2]. A matrix is all that the rank holds of it, with its fused
/// parts together. A NaN or an infinity fails the update.
[[nodiscard]] std::shared_ptr<const Layout> quantised_layout(const Quantisation& quantisation);

/// The tensors of `quantisation.outputs(weight)`, on the weight's device. If the quantisation
/// `needs_largest()`, `largest` may replace the weight's own largest magnitude, as when fused
/// matrices share a scale. It has one element, or one for each matrix. Throws UsageError for a NaN
/// or an infinity.
[[nodiscard]] Tensors quantise(const Quantisation& quantisation, const at::Tensor& weight,
                               const at::Tensor& largest = {});

/// What one FP8 scale covers. Scales are float32, and multiply the codes.
enum class Fp8Scales : std::uint8_t {
  block,        ///< 128 x 128 elements: `_scale_inv` [.., ceil(N / 128), ceil(K / 128)]
  block_ue8m0,  ///< the same, with each scale a power of two
  channel,      ///< a row: `_scale` [.., N, 1]
  tensor,       ///< all that the rank holds of a matrix: `_scale` [1], or [E]
};

/// Quantises bfloat16, float16 or float32 to float8_e4m3fn. The runtime tensors are the codes,
/// under the weight's name, and their scales. A NaN or an infinity fails the update.
[[nodiscard]] std::shared_ptr<const Layout> fp8_layout(Fp8Scales scales = Fp8Scales::block);

/// Quantises bfloat16, float16 or float32 to compressed-tensors' symmetric INT4, in groups of 32
/// columns. The runtime tensors are `_packed` [.., N, K / 8], `_scale` [.., N, K / 32] in the
/// weight's dtype, and `_shape` [.., 2]. A NaN or an infinity fails the update.
[[nodiscard]] std::shared_ptr<const Layout> int4_layout();

/// For a weight that arrives as float8_e4m3fn, followed by its `_scale_inv` for each block or its
/// `_scale` for each row. Both land in place, and no update may write one without the other.
[[nodiscard]] std::shared_ptr<const Layout> stored_fp8_layout();

/// What `first` gives, with the last two dimensions exchanged, as vllm-ascend keeps its experts.
/// Runtime tensors with fewer dimensions than the weight stay as they are.
///
///     transposed_layout(fp8_layout(Fp8Scales::channel))
[[nodiscard]] std::shared_ptr<const Layout> transposed_layout(
    std::shared_ptr<const Layout> first = plain_layout());

/// The blocks that FlashInfer's TRT-LLM kernels read, for bfloat16 experts: `w13` becomes
/// [E, H / 64, 2 I, 64] and `w2` [E, I / 64, H, 64], with I padded to a multiple of 128. The role
/// says which of the two a tensor is. Invertible.
[[nodiscard]] std::shared_ptr<const Layout> flashinfer_layout();

/// A `kv_b_proj` lands in place, and `W_UK_T` [heads, key rows, K] and `W_UV` [heads, K, value
/// rows] are derived from it, by `LocalTensor::head`. `first` is the plain layout or
/// `stored_fp8_layout()`, with which the two are dequantised to bfloat16.
[[nodiscard]] std::shared_ptr<const Layout> mla_layout(
    const std::shared_ptr<const Layout>& first = plain_layout());

}  // namespace weightcast
