#pragma once

#include <cstdint>

#include "base/host_device.hpp"

namespace weightcast {

/// SplitMix64's finaliser: a bijection that maps zero to zero.
WEIGHTCAST_HOST_DEVICE constexpr std::uint64_t mix(std::uint64_t bits) {
  bits = (bits ^ (bits >> 30U)) * 0xBF58'476D'1CE4'E5B9;
  bits = (bits ^ (bits >> 27U)) * 0x94D0'49BB'1331'11EB;
  return bits ^ (bits >> 31U);
}

}  // namespace weightcast
