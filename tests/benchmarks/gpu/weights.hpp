// A model that goes from rank 0 to rank 1, by any means.
#pragma once

#include <cstdint>

#include "benchmarks/gpu/timing.hpp"
#include "weightcast/options.hpp"

namespace weightcast::benchmark {

/// How one version differs from the one before.
enum class Change : std::uint8_t { all, one_percent };

/// One rank's copy of the model. Each rank can make any version for itself, on its device.
class Weights {
 public:
  Weights(const Bench& bench, std::int64_t bytes, Change change);

  [[nodiscard]] const Tensors& tensors() const { return tensors_; }

  /// Both ranks call this. For each sample, rank 0 writes the next version, both run `transfer`,
  /// and both check every byte. The slower rank's time counts.
  [[nodiscard]] Measurement time(const std::function<void(Version)>& transfer) const;

 private:
  [[nodiscard]] at::Tensor values(std::size_t index, Version version) const;
  [[nodiscard]] double sample(Version version, const std::function<void(Version)>& transfer) const;

  const Bench& bench_;
  Change change_;
  Tensors tensors_;
};

}  // namespace weightcast::benchmark
