#include "benchmarks/gpu/bench.hpp"

#include <ATen/Context.h>
#include <ATen/ops/empty.h>

namespace weightcast::benchmark {

Sizes Sizes::tiny() {
  constexpr std::int64_t kKiB = 1024;
  return {.buckets = {16 * kKiB, 64 * kKiB},
          .sweep = 128 * kKiB,
          .experts = {2, 256, 256},
          .tensor = 64 * kKiB,
          .colocated_model = 512 * kKiB,
          .delta_model = 256 * kKiB,
          .link_model = 128 * kKiB,
          .samples = 2,
          .model_samples = 2};
}

std::optional<int> Bench::gpu() const {
  return device.is_cuda() ? std::optional<int>(device.index()) : std::nullopt;
}

at::Tensor Bench::empty(const Shape& shape, at::ScalarType type) const {
  return at::empty(shape, at::TensorOptions(device).dtype(type));
}

at::Tensor Bench::random(std::uint64_t seed, const Shape& shape, at::ScalarType type) const {
  at::Tensor weights = empty(shape, type);
  const at::Tensor values = operand(weights);
  at::Generator generator = at::globalContext().defaultGenerator(values.device());
  generator.set_current_seed(seed);
  values.normal_(0, 0.02, generator);
  return weights;
}

// ATen copies between contiguous tensors of one dtype with cudaMemcpyAsync.
Work Bench::copies(std::int64_t count, std::int64_t bytes) const {
  std::vector<std::pair<at::Tensor, at::Tensor>> pairs;
  pairs.reserve(count);
  for (std::int64_t i = 0; i < count; ++i) {
    pairs.emplace_back(empty({bytes / 2}), random(i, {bytes / 2}));
  }
  return [pairs] {
    for (const auto& [to, from] : pairs) {
      to.copy_(from);
    }
  };
}

std::string describe_bytes(std::int64_t bytes) {
  constexpr std::array kUnits{"B", "KiB", "MiB", "GiB"};
  std::size_t unit = 0;
  for (; bytes % 1024 == 0 && unit + 1 < kUnits.size(); ++unit) {
    bytes /= 1024;
  }
  return text(bytes, ' ', kUnits.at(unit));
}

}  // namespace weightcast::benchmark
