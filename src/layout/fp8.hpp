// Weights that arrive as FP8, with their scales.
#pragma once

#include <optional>
#include <vector>

#include "layout/checks.hpp"
#include "weightcast/layouts.hpp"

namespace weightcast::layouts {

/// Returns the kind of scale that follows the weight, judged by its name, or nothing if none
/// follows.
[[nodiscard]] std::optional<Fp8Scales> stored_scales(const std::vector<LocalTensor>& canonical);

/// The quantisation of `fp8_layout(scales)`.
[[nodiscard]] Quantisation quantisation_of(Fp8Scales scales);

/// Rows `first` to `first + count` of an FP8 matrix, times their scales, in float32.
[[nodiscard]] at::Tensor dequantise(const at::Tensor& codes, const at::Tensor& scales, Block block,
                                    std::int64_t first, std::int64_t count);

}  // namespace weightcast::layouts
