// A rank's weights and gate, as src/receiver keeps them, with a number in the place of each tensor.
#pragma once

#include <array>
#include <bitset>
#include <cstdint>
#include <optional>
#include <string>

#include "commit/messages.hpp"

namespace weightcast::commit::simulation {

inline constexpr std::size_t kParameters = 3;

/// For each parameter, the version whose bytes it holds.
using Weights = std::array<Version, kParameters>;
inline constexpr Version kGarbage = -1;

/// The parameters that a request writes. In a subset they are named "0", "1" and "2".
using Writes = std::bitset<kParameters>;

[[nodiscard]] inline Writes writes_of(const Request& request) {
  Writes writes;
  if (request.kind != CallKind::update) {
    return writes;
  }
  if (!request.subset) {
    return writes.set();
  }
  for (const std::string& name : *request.subset) {
    writes.set(std::stoul(name));
  }
  return writes;
}

struct Engine {
  Weights weights{kGarbage, kGarbage, kGarbage};
  Weights shadows{kGarbage, kGarbage, kGarbage};
  Writes valid;
  std::optional<Version> version;
  std::optional<std::uint64_t> limit;  ///< of `steps`, during a hold
  std::uint64_t steps = 0;

  [[nodiscard]] static Engine loaded() {
    return {.weights = {}, .valid = Writes().set(), .version = 0, .limit = std::nullopt};
  }

  /// The version that a step would get now, if the gate would let it in.
  [[nodiscard]] std::optional<Version> serves() const {
    return !limit || steps < *limit ? version : std::nullopt;
  }

  void close(Writes writes) {
    version.reset();
    valid &= ~writes;
  }
};

}  // namespace weightcast::commit::simulation
