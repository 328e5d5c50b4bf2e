// How a largest magnitude becomes a scale, and floats become 8-bit codes, on the host and on a GPU
// alike. Where a GPU has an instruction for a conversion, the host has a function with its bits.
#pragma once

#include <array>
#include <cmath>
#include <cstdint>
#include <limits>
#include <optional>
#include <type_traits>

#ifdef __CUDACC__
#include <cuda_fp8.h>
#endif

#include "kernels/floats.hpp"
#include "weightcast/tensor.hpp"

namespace weightcast::kernels {

/// A format and a convention, as numbers. docs/layouts.md gives the formulas.
struct CodeRule {
  DType weight{};  ///< to which the floats are cast first
  DType codes{};   ///< `encode` makes only float8_e4m3fn and int8
  DType scales{};  ///< a wide float, or uint8 for a biased exponent

  // The exact scale is the largest magnitude over `divisor`, kept within these bounds.
  float divisor = 1;
  float least = 0;
  float most = std::numeric_limits<float>::max();

  /// How the exact scale is rounded to a power of two.
  struct Power {
    std::int32_t increment = 0;  ///< added to its bits, before the fraction is dropped
    std::int32_t shift = 0;      ///< taken from the exponent
    float tiny = 0;              ///< a smaller quotient gets `tiny_exponent`
    std::int32_t tiny_exponent = 0;
    std::int32_t least_applied = 0;  ///< codes are made as if no exponent were below this
  };
  std::optional<Power> power = std::nullopt;
  float for_zero = 0;  ///< replaces any other kind of scale if it rounds to zero

  bool by_reciprocal = false;        ///< `x * (1 / s)`, and not `x / s`
  DType precision = DType::float32;  ///< to which that result is rounded
};

/// Unlike `Format::widen` and `Format::narrow`, these two may change the payload of a NaN.
template <typename Format>
WEIGHTCAST_HOST_DEVICE float value_of(typename Format::Bits bits) {
#ifdef __CUDA_ARCH__
  if constexpr (std::is_same_v<Format, Float16>) {
    return __half2float(__ushort_as_half(bits));
  }
#endif
  return same_bits<float>(Format::widen(bits));
}

template <typename Format>
WEIGHTCAST_HOST_DEVICE Format::Bits nearest(float value) {
#ifdef __CUDA_ARCH__
  if constexpr (std::is_same_v<Format, Float16>) {
    return __half_as_ushort(__float2half_rn(value));
  } else if constexpr (std::is_same_v<Format, BFloat16>) {
    return __bfloat16_as_ushort(__float2bfloat16_rn(value));
  }
#endif
  return Format::narrow(same_bits<Float32::Bits>(value));
}

template <std::size_t Count>
WEIGHTCAST_HOST_DEVICE void round_to(DType dtype, std::array<float, Count>& values) {
  const auto round = [&](auto format) {
    for (float& value : values) {
      value = value_of<decltype(format)>(nearest<decltype(format)>(value));
    }
  };
  if (dtype == DType::bfloat16) {
    round(BFloat16{});
  } else if (dtype == DType::float16) {
    round(Float16{});
  }
}

WEIGHTCAST_HOST_DEVICE inline float rounded_to(DType dtype, float value) {
  std::array values{value};
  round_to(dtype, values);
  return values[0];
}

/// The nearest float8_e4m3fn within ±448, ties to even. The value is not a NaN.
WEIGHTCAST_HOST_DEVICE inline std::uint32_t fp8_code(float value) {
  const float magnitude = std::fmin(std::fabs(value), 448.0F);
  // Floats just above 2^14 are 2^-9 apart, as subnormal codes are, so the addition rounds.
  const std::uint32_t code =
      magnitude < 0x1p-6F
          ? same_bits<std::uint32_t>(magnitude + 0x1p14F) - same_bits<std::uint32_t>(0x1p14F)
          : Float32::round_off(same_bits<std::uint32_t>(magnitude) - ((127U - 7U) << 23U), 20);
  return code | ((same_bits<std::uint32_t>(value) & Float32::kSign) >> 24U);
}

/// Two codes, the first in the low byte.
WEIGHTCAST_HOST_DEVICE inline std::uint32_t fp8_codes(float first, float second) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 890
  return __nv_cvt_float2_to_fp8x2({first, second}, __NV_SATFINITE, __NV_E4M3);
#else
  return fp8_code(first) | (fp8_code(second) << 8U);
#endif
}

WEIGHTCAST_HOST_DEVICE inline std::uint32_t int8_codes(float first, float second) {
  // Floats around 1.5 * 2^23 are 1 apart, so the addition leaves the integer in the low bits.
  const auto code = [](float value) {
    return same_bits<std::uint32_t>(std::fmin(std::fmax(value, -128.0F), 127.0F) + 0x1.8p23F) &
           0xFFU;
  };
  return code(first) | (code(second) << 8U);
}

struct Scale {
  float stored;  ///< the scale, or its biased exponent if that is what the rule stores
  float factor;  ///< by which elements are divided
  float reciprocal;
};

WEIGHTCAST_HOST_DEVICE inline Scale scale_from(const CodeRule& rule, float largest) {
  const float quotient = largest / rule.divisor;
  const float exact = std::fmin(std::fmax(quotient, rule.least), rule.most);
  Scale scale{};
  if (rule.power) {
    const auto at_least = [](std::int32_t a, std::int32_t b) { return a > b ? a : b; };
    const CodeRule::Power& power = *rule.power;
    const auto rounded = static_cast<std::int32_t>(
        (same_bits<std::uint32_t>(exact) + static_cast<std::uint32_t>(power.increment)) >> 23U);
    const std::int32_t exponent =
        quotient < power.tiny ? power.tiny_exponent : at_least(rounded - power.shift, 0);
    // An exponent of zero stands for the subnormal 2^-127.
    scale.factor =
        same_bits<float>(at_least(at_least(exponent, power.least_applied) << 23U, 1 << 22U));
    scale.stored = rule.scales == DType::uint8 ? static_cast<float>(exponent) : scale.factor;
  } else {
    const float rounded = rounded_to(rule.scales, exact);
    scale.stored = scale.factor = rounded == 0 ? rule.for_zero : rounded;
  }
  scale.reciprocal = 1 / scale.factor;
  return scale;
}

/// `value / scale.factor` in three operations, where a GPU's own division takes eleven. The
/// remainder is exact, and correcting by it rounds correctly, unless something underflows. For a
/// scale that `is_moderate`, that happens only to a quotient whose code is zero anyway.
WEIGHTCAST_HOST_DEVICE inline float divided_by(Scale scale, float value) {
  const float estimate = value * scale.reciprocal;
  const float excess = std::fma(estimate, scale.factor, -value);  // this sign keeps that of a zero
  return std::fma(-excess, scale.reciprocal, estimate);
}

WEIGHTCAST_HOST_DEVICE inline bool is_moderate(Scale scale) {
  return scale.factor >= 0x1p-60F && scale.factor <= 0x1p60F;
}

/// The codes of values that share a scale, four to a word with the first in its lowest byte.
template <std::size_t Count>
WEIGHTCAST_HOST_DEVICE std::array<std::uint32_t, Count / 4> encode(
    const CodeRule& rule, Scale scale, std::array<float, Count> values) {
  if (rule.by_reciprocal) {
    for (float& value : values) {
      value *= scale.reciprocal;
    }
  } else if (is_moderate(scale)) {
    for (float& value : values) {
      value = divided_by(scale, value);
    }
  } else {
    for (float& value : values) {
      value /= scale.factor;
    }
  }
  round_to(rule.precision, values);

  std::array<std::uint32_t, Count / 4> words{};
  const auto fill = [&](auto pair) {
    for (std::size_t i = 0; i < Count; i += 4) {
      words[i / 4] = pair(values[i], values[i + 1]) | (pair(values[i + 2], values[i + 3]) << 16U);
    }
  };
  if (rule.codes == DType::int8) {
    fill([](float first, float second) { return int8_codes(first, second); });
  } else {
    fill([](float first, float second) { return fp8_codes(first, second); });
  }
  return words;
}

}  // namespace weightcast::kernels
