#include "cli/random.hpp"

#include <xxhash.h>

#include <string>

#include "base/mix.hpp"
#include "base/text.hpp"

namespace weightcast::cli {
namespace {

std::uint64_t hash(const std::string& bytes) { return XXH3_64bits(bytes.data(), bytes.size()); }

/// Output number `index` of SplitMix64.
std::uint64_t split_mix(std::uint64_t key, std::uint64_t index) {
  return mix(key + (index * 0x9e3779b97f4a7c15));
}

}  // namespace

RandomTensor::RandomTensor(std::int64_t seed, Version version, std::string_view name, DType dtype)
    : key_(hash(text(seed, ' ', version, ' ', name))) {
  // No value is more than 3.5 deviations from the mean, so codes stay below e4m3's 448.
  constexpr float kCodeDeviation = 100;
  if (dtype == DType::float8_e4m3fn) {
    deviation_ = kCodeDeviation;
  } else if (name.ends_with(".weight_scale") || name.ends_with(".weight_scale_inv")) {
    mean_ = deviation_ / kCodeDeviation;
    deviation_ = mean_ / 10;
  } else if (name.ends_with("norm.weight")) {
    mean_ = 1;
  }
}

void RandomTensor::fill(std::int64_t first, std::span<float> values) const {
  // The sum of four 16-bit draws has a deviation of 2^16 / sqrt(3).
  constexpr std::uint64_t kDraw = 0xffff;
  const float step = deviation_ / 37837;
  // Adding the mean as an integer leaves one rounding, so a host that fuses a multiply with an add
  // gets the same bits as one that does not.
  const int shift = static_cast<int>(mean_ / step) - static_cast<int>(2 * kDraw);
  for (std::size_t i = 0; i < values.size(); ++i) {
    const std::uint64_t bits = split_mix(key_, first + i);
    const std::uint64_t sum =
        (bits & kDraw) + (bits >> 16 & kDraw) + (bits >> 32 & kDraw) + (bits >> 48);
    values[i] = static_cast<float>(static_cast<int>(sum) + shift) * step;
  }
}

}  // namespace weightcast::cli
