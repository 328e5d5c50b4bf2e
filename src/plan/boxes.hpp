// The geometry of boxes within one tensor.
#pragma once

#include <functional>
#include <optional>
#include <span>

#include "plan/manifest.hpp"
#include "weightcast/tensor.hpp"

namespace weightcast::plan {

/// The overlap of two boxes of one tensor, or nothing if they are disjoint.
[[nodiscard]] std::optional<Box> intersection(const Box& one, const Box& other);

/// `box`, with its offset counted from the corner of `outer`.
[[nodiscard]] Box relative_to(const Box& outer, Box box);
/// The inverse of `relative_to`.
[[nodiscard]] Box placed_in(const Box& outer, Box box);

/// Receives a cell, and the ascending indices of the boxes that contain it.
using CellVisitor = std::function<void(const Box& cell, std::span<const Index> inside)>;

/// Cuts the union of `boxes` into disjoint cells, none of which straddles the edge of a box.
void overlay(std::span<const Box* const> boxes, const CellVisitor& visit);
void overlay(const std::vector<Box>& boxes, const CellVisitor& visit);

/// Where in its local tensor a part lies.
[[nodiscard]] Box local_box(const Part& part);

/// Throws UsageError unless the parts and the padding cover `local` exactly once.
void check_tiling(const LocalTensor& local);

}  // namespace weightcast::plan
