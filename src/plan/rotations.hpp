// The orders in which a chain can pass through the same ranks, entering each node at another one.
#pragma once

#include <cstddef>
#include <vector>

#include "plan/plan.hpp"

namespace weightcast::plan {

/// A chain's stops on one node form a cycle. Rotation `n` enters the node at the `n`th of them and
/// goes round from there, so under all rotations a rank has the same two neighbours on its node.
///
/// A wave is rotated only if it lasts long enough, because it must go all the way round the cycle
/// before the next wave enters. On a node with one NIC, rotating gains nothing and is predicted to
/// cost up to 6%.
class Rotations {
 public:
  Rotations(const Route& route, const std::vector<int>& nodes);

  /// This many rotations enter each node equally often at each stop. Rotation 0 is the route.
  [[nodiscard]] Index count() const { return count_; }
  /// The most stops on a node that the rotations reorder.
  [[nodiscard]] Index widest() const { return widest_; }
  /// The position at which the chain enters the first such node. There is one if `count() > 1`.
  [[nodiscard]] Index first_entry() const { return cycles_.front().first; }

  /// `route` is the one that the constructor was given.
  [[nodiscard]] Route rotate(const Route& route, Index rotation) const;

 private:
  /// Consecutive positions in `Route::receivers`.
  struct Cycle {
    Index first;
    Index size;
  };

  std::vector<Cycle> cycles_;
  Index count_ = 1;
  Index widest_ = 1;
};

}  // namespace weightcast::plan
