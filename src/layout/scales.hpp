// How each format and convention turns largest magnitudes into scales. docs/layouts.md gives the
// formulas. Every tensor here is float32, and has an element for each block of a stack of matrices,
// or for each matrix.
#pragma once

#include <cstdint>
#include <optional>

#include "kernels/codes.hpp"
#include "plan/encoding.hpp"
#include "weightcast/layout.hpp"

namespace weightcast::layouts {

inline constexpr float kLargestFp8 = 448;
inline constexpr float kLargestFp4 = 6;

/// The scales of some blocks, and how an element x becomes the value that is rounded to its code.
struct Scales {
  enum class Operation : std::uint8_t {
    quotient,    ///< x / factor
    reciprocal,  ///< x * (1 / factor)
    product,     ///< x * factor
  };

  at::Tensor stored;  ///< gives the output when it is cast to the scales' dtype
  at::Tensor factors;
  Operation operation = Operation::quotient;
  DType precision = DType::float32;  ///< to which the result of the operation is rounded
};

/// The numbers from which both ATen and the GPU's kernel make the scales. NVFP4 and slime's INT4
/// have formulas of their own.
[[nodiscard]] std::optional<kernels::CodeRule> rule_of(const plan::Encoding& encoding);

/// `global_scale` is defined only for NVFP4.
[[nodiscard]] Scales scales_from(const plan::Encoding& encoding, const at::Tensor& largest,
                                 const at::Tensor& global_scale);

/// NVFP4's global scales, from the largest magnitude in each matrix.
[[nodiscard]] at::Tensor global_scale_from(const plan::Encoding& encoding,
                                           const at::Tensor& largest);

/// The nearest values of `dtype`, in float32.
[[nodiscard]] at::Tensor rounded_to(DType dtype, const at::Tensor& values);

}  // namespace weightcast::layouts
