// What every row of the GPU benchmark works with.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <functional>
#include <optional>
#include <vector>

#include "benchmarks/measuring.hpp"

namespace weightcast::benchmark {

inline constexpr std::int64_t kMiB = std::int64_t{1} << 20U;

/// How much work the rows do. Sizes are in bytes of bfloat16.
struct Sizes {
  std::vector<std::int64_t> buckets = {4 * kMiB, 32 * kMiB};
  /// A kernel's sample goes once through this many bytes of different buckets. That is five times
  /// an H100's L2 cache, so no bucket is still there from the sample before.
  std::int64_t sweep = 256 * kMiB;
  Shape experts = {16, 2048, 4096};

  std::int64_t tensor = 64 * kMiB;  ///< each of a model's
  std::int64_t colocated_model = 4096 * kMiB;
  std::int64_t delta_model = 1024 * kMiB;
  std::int64_t link_model = 256 * kMiB;

  int samples = 15;
  int model_samples = 5;

  /// These only show that each row works.
  [[nodiscard]] static Sizes tiny();
};

struct Bench {
  at::Device device;
  Sizes sizes;
  /// Returns a tensor over the same memory on which ATen's operators work. That is the tensor
  /// itself, except on the test double, which has no such operators.
  std::function<at::Tensor(const at::Tensor&)> operand = std::identity();

  [[nodiscard]] std::optional<int> gpu() const;

  [[nodiscard]] at::Tensor empty(const Shape& shape, at::ScalarType type = at::kBFloat16) const;
  /// Weights that are made on the device. A seed gives the same ones in every process.
  [[nodiscard]] at::Tensor random(std::uint64_t seed, const Shape& shape,
                                  at::ScalarType type = at::kBFloat16) const;

  /// The yardstick of a row: a device-to-device copy of each of `count` buffers.
  [[nodiscard]] Work copies(std::int64_t count, std::int64_t bytes) const;
};

/// `4 MiB`, in the largest unit that divides it.
[[nodiscard]] std::string describe_bytes(std::int64_t bytes);

}  // namespace weightcast::benchmark
