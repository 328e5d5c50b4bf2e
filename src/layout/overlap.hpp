// Works out whether two strided tensors share any bytes.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <optional>
#include <utility>

#include "weightcast/tensor.hpp"

namespace weightcast {

/// The bytes that a dense tensor with any strides occupies. It is not empty, but its storage may
/// have been freed for now.
class Occupancy {
 public:
  explicit Occupancy(const at::Tensor& tensor);

  /// Orders by the first byte, and puts the longer of two first.
  [[nodiscard]] bool comes_before(const Occupancy& other) const;
  /// Whether its last byte is at or after the first of one that does not come before it.
  [[nodiscard]] bool reaches(const Occupancy& later) const;
  /// Whether the two have any byte in common. Interleaved views do not.
  [[nodiscard]] bool overlaps(const Occupancy& other) const;
  /// The index at which `inner` begins, if it is a box of this tensor.
  [[nodiscard]] std::optional<Shape> corner_of(const Occupancy& inner) const;

 private:
  std::pair<int, std::uintptr_t> space_;  // the device, and the storage if it has no address
  std::int64_t begin_;
  std::int64_t end_;
  at::ScalarType dtype_;
  Shape shape_;
  Shape strides_;  // in bytes
};

}  // namespace weightcast
