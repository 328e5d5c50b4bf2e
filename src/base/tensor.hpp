// Predicates on dtypes and boxes that several components use.
#pragma once

#include "weightcast/tensor.hpp"

namespace weightcast {

/// bfloat16, float16 or float32.
[[nodiscard]] bool is_wide_float(DType dtype);

/// Whether `box` lies within `shape`. It is safe for any numbers.
[[nodiscard]] bool fits(const Box& box, const Shape& shape);

}  // namespace weightcast
