// The names of the options' values, as messages and the command spell them.
#pragma once

#include <array>
#include <cstddef>
#include <string_view>

#include "weightcast/options.hpp"

namespace weightcast {

// Each is in the order of its enumeration.
inline constexpr auto kModeNames = std::to_array<std::string_view>({"in-place", "staged"});
inline constexpr auto kScheduleNames = std::to_array<std::string_view>({"relay", "broadcast"});
inline constexpr auto kTransportNames =
    std::to_array<std::string_view>({"auto", "mpi", "nccl", "ucx", "torch"});

constexpr std::string_view name_of(Mode it) { return kModeNames.at(static_cast<std::size_t>(it)); }
constexpr std::string_view name_of(Schedule it) {
  return kScheduleNames.at(static_cast<std::size_t>(it));
}
constexpr std::string_view name_of(Transport it) {
  return kTransportNames.at(static_cast<std::size_t>(it));
}

}  // namespace weightcast
