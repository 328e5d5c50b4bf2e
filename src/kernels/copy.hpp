// Moves boxes between strided tensors and the packed bytes of a bucket.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "weightcast/tensor.hpp"

namespace weightcast::kernels {

/// A run of a box's elements, in row-major order, and its place in a bucket.
struct Run {
  Shape extent;             ///< of the box
  std::int64_t first = 0;   ///< element of the box at which the run starts
  std::int64_t count = 0;   ///< at least 1
  std::int64_t offset = 0;  ///< in the bucket, in bytes: a multiple of 16
};

/// One row of a copy table, bound to an address. Trivially copyable, so that a GPU can read it.
struct Copy {
  std::byte* origin = nullptr;  ///< the box's first element
  // The rest is private to the kernels.
};

/// `strides` are in elements of `held`, the tensor's dtype. The bucket holds `packed`.
[[nodiscard]] Copy make_copy(std::byte* origin, const Shape& strides, DType held, DType packed,
                             const Run& run);

/// Whether a copy can turn one dtype into the other.
[[nodiscard]] bool convertible(DType from, DType to);

void pack(std::span<const Copy> copies, std::byte* bucket);
void unpack(std::span<const Copy> copies, const std::byte* bucket);

}  // namespace weightcast::kernels
