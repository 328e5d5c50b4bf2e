// Random weights, for a model that has only a `config.json`.
#pragma once

#include <cstdint>
#include <span>
#include <string_view>

#include "weightcast/options.hpp"
#include "weightcast/tensor.hpp"

namespace weightcast::cli {

/// The values of one version of one tensor. Each follows from its index alone, so any rank can make
/// any box. They are bell-shaped with a deviation of 0.02, and a mean of 1 in a norm and 0
/// elsewhere. For an FP8 weight, that holds of the codes times their scales, which are positive.
class RandomTensor {
 public:
  RandomTensor(std::int64_t seed, Version version, std::string_view name, DType dtype);

  /// The elements from `first` on, counted in row-major order over the whole tensor.
  void fill(std::int64_t first, std::span<float> values) const;

 private:
  std::uint64_t key_;
  float mean_ = 0;
  float deviation_ = 0.02F;
};

}  // namespace weightcast::cli
