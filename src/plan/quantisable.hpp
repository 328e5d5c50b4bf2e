// Finds the boxes of a tensor that trainer ranks can quantise by themselves.
#pragma once

#include <vector>

#include "plan/plan.hpp"

namespace weightcast::plan {

/// A box of floats, all of which the same groups hold and the same feeds want. Its feeds quantise
/// alike.
struct Cell {
  Box box;
  std::vector<ShardRef> offers;  ///< a cell that spans several shards has those of its first rows
  std::vector<Index> feeds;      ///< in `Roster::feeds()`
};

/// The cells that cover a tensor's feeds, all of which the trainer must offer. Leaves it to the
/// engine to quantise each feed that some cell cuts inside a block, together with its partners.
[[nodiscard]] std::vector<Cell> find_cells(const Roster& roster, Index tensor, Plan& plan);

}  // namespace weightcast::plan
