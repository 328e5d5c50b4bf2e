// The floating-point formats that a copy can cast between, on the host and on a GPU alike. Each
// widens to the bits of a float32, and narrows from them to the nearest value, ties to even.
#pragma once

#include <cstdint>
#include <cstring>

#include "base/host_device.hpp"

namespace weightcast::kernels {

/// `std::bit_cast`, which not every nvcc offers on a GPU.
template <typename To, typename From>
WEIGHTCAST_HOST_DEVICE To same_bits(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

struct Float32 {
  using Bits = std::uint32_t;
  static constexpr Bits kSign = 0x8000'0000;
  static constexpr Bits kInfinity = 0x7F80'0000;
  static constexpr Bits kQuiet = 0x0040'0000;

  WEIGHTCAST_HOST_DEVICE static Bits widen(Bits bits) { return bits; }
  WEIGHTCAST_HOST_DEVICE static Bits narrow(Bits bits) { return bits; }

  /// Shifts right, rounding to even. A carry out of the fraction rightly raises the exponent.
  WEIGHTCAST_HOST_DEVICE static Bits round_off(Bits bits, unsigned dropped) {
    return (bits + ((1U << (dropped - 1)) - 1) + ((bits >> dropped) & 1U)) >> dropped;
  }
};

struct BFloat16 {
  using Bits = std::uint16_t;
  static constexpr Bits kNan = 0x7FC0;

  WEIGHTCAST_HOST_DEVICE static Float32::Bits widen(Bits bits) {
    return Float32::Bits{bits} << 16U;
  }

  WEIGHTCAST_HOST_DEVICE static Bits narrow(Float32::Bits bits) {
    const bool nan = (bits & ~Float32::kSign) > Float32::kInfinity;
    return nan ? kNan : static_cast<Bits>(Float32::round_off(bits, 16));
  }
};

struct Float16 {
  using Bits = std::uint16_t;
  static constexpr unsigned kSign = 0x8000;
  static constexpr unsigned kInfinity = 0x7C00;
  static constexpr unsigned kNan = 0x7E00;
  static constexpr unsigned kLeastNormal = 0x0400;
  static constexpr unsigned kDropped = 13;  ///< bits of a float32's fraction that do not fit
  static constexpr unsigned kRebias = (127U - 15U) << 23U;

  WEIGHTCAST_HOST_DEVICE static Float32::Bits widen(Bits bits) {
    const unsigned magnitude = bits & ~kSign;
    Float32::Bits wide = (magnitude << kDropped) + kRebias;
    if (magnitude < kLeastNormal) {
      wide = same_bits<Float32::Bits>(static_cast<float>(magnitude) * 0x1p-24F);
    } else if (magnitude >= kInfinity) {
      wide |= Float32::kInfinity | (magnitude == kInfinity ? 0 : Float32::kQuiet);
    }
    return ((bits & kSign) << 16U) | wide;
  }

  WEIGHTCAST_HOST_DEVICE static Bits narrow(Float32::Bits bits) {
    const Float32::Bits magnitude = bits & ~Float32::kSign;
    unsigned half = Float32::round_off(magnitude - kRebias, kDropped);
    if (magnitude < (kLeastNormal << kDropped) + kRebias) {
      // Floats just above 0.5 are 2^-24 apart, as subnormals are, so the addition does the
      // rounding.
      half = same_bits<unsigned>(same_bits<float>(magnitude) + 0.5F) - same_bits<unsigned>(0.5F);
    } else if (half >= kInfinity) {
      half = magnitude > Float32::kInfinity ? kNan : kInfinity;
    }
    return static_cast<Bits>(((bits >> 16U) & kSign) | half);
  }
};

}  // namespace weightcast::kernels
