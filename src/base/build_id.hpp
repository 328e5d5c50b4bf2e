// Identifies the build. Each rank computes plans and digests by itself, so ranks of different
// builds must not work together.
#pragma once

#include <cstdint>
#include <iomanip>
#include <string>
#include <string_view>

#include "base/text.hpp"

namespace weightcast {

/// Ranks exchange this id to find out whether their builds differ, so its form must never change.
using BuildId = std::uint32_t;

/// A hash of the sources, which cmake/build_id.cmake makes. Link `weightcast_build_id` for it.
[[nodiscard]] BuildId build_id();

/// The message for two ranks whose builds differ.
[[nodiscard]] inline std::string different_builds(std::string_view one, BuildId its,
                                                  std::string_view other, BuildId others) {
  return text(one, " runs build ", std::hex, std::setfill('0'), std::setw(8), its,
              " of weightcast but ", other, " runs build ", std::setw(8), others,
              "; install the same release or commit for the trainer and every engine");
}

}  // namespace weightcast
