// Rosters written out rank by rank.
#pragma once

#include <gmock/gmock.h>

#include <vector>

#include "plan/plan.hpp"

namespace weightcast::test {

/// Rows `part` of `parts`, or the whole tensor.
inline Box rows(const TensorSpec& tensor, int part = 0, int parts = 1) {
  Box box = Box::whole(tensor.shape);
  box.extent[0] /= parts;
  box.offset[0] = part * box.extent[0];
  return box;
}

/// Adds a parameter that is these boxes. Unless it is in place, opening it takes their bytes.
inline void want(plan::Manifest& manifest, const std::vector<std::pair<TensorSpec, Box>>& parts,
                 bool in_place = true, bool invertible = true) {
  std::int64_t bytes = 0;
  for (const auto& [tensor, box] : parts) {
    manifest.entries.push_back({tensor, box, static_cast<plan::Index>(manifest.parameters.size())});
    bytes += box.extent.elements() * size_of(tensor.dtype);
  }
  manifest.parameters.push_back(
      {"fused." + parts.front().first.name, in_place ? 0 : bytes, invertible});
}

inline std::vector<int> nodes_of(int ranks, int ranks_per_node) {
  std::vector<int> nodes(ranks);
  for (int rank = 0; rank < ranks; ++rank) {
    nodes[rank] = rank / ranks_per_node;
  }
  return nodes;
}

}  // namespace weightcast::test
