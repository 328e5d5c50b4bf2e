// Finds the parameters of an engine that share memory.
#pragma once

#include <span>
#include <vector>

#include "plan/manifest.hpp"
#include "weightcast/layout.hpp"

namespace weightcast::receiver {

struct Resident {
  const Parameter* parameter;
  bool is_frozen;  ///< true only if all of it is frozen
};

/// The boxes of checkpoint tensors that land in the same elements, whose values must be equal.
/// Throws UsageError for any other overlap, since one parameter would then damage another.
[[nodiscard]] std::vector<plan::Manifest::Tie> find_ties(std::span<const Resident> residents);

}  // namespace weightcast::receiver
