// The geometry of boxes within one tensor.
#pragma once

#include <functional>
#include <span>

#include "plan/manifest.hpp"
#include "weightcast/tensor.hpp"

namespace weightcast::plan {

/// Whether `box` has the dimensions of `shape` and lies inside it.
[[nodiscard]] bool fits(const Box& box, const Shape& shape);

/// Receives a cell, and the ascending indices of the boxes that contain it.
using CellVisitor = std::function<void(const Box& cell, std::span<const Index> inside)>;

/// Cuts the union of `boxes` into disjoint cells, none of which straddles the edge of a box.
void overlay(std::span<const Box* const> boxes, const CellVisitor& visit);

/// Where in its local tensor a part lies.
[[nodiscard]] Box local_box(const Part& part);

/// Throws UsageError unless the parts and the padding cover `local` exactly once.
void check_tiling(const LocalTensor& local);

}  // namespace weightcast::plan
