#pragma once

#include <algorithm>
#include <vector>

#include "weightcast/options.hpp"

namespace weightcast::protocol {

/// What all ranks know of one another once they have met.
struct Team {
  /// For each rank, the lowest rank of its engine. A rank in no engine is its own.
  std::vector<int> engines;
  int coordinator = 0;
  Seconds timeout{};
  std::vector<bool> trainers = {};  ///< for each rank, whether it is one

  [[nodiscard]] int size() const { return static_cast<int>(engines.size()); }
  [[nodiscard]] Seconds heartbeat_interval() const { return std::min(timeout / 8, Seconds(1)); }
};

}  // namespace weightcast::protocol
