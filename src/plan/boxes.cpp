#include "plan/boxes.hpp"

#include <algorithm>
#include <vector>

#include "base/tensor.hpp"
#include "base/text.hpp"
#include "weightcast/error.hpp"

namespace weightcast::plan {
namespace {

/// Sweeps along `dim`, then cuts each slab by the boxes in it alone, so that the cells do not
/// multiply as they would on a grid.
void sweep(std::span<const Box* const> boxes, std::vector<Index> waiting, std::size_t dim,
           Box& cell, const CellVisitor& visit) {
  if (dim == cell.extent.size()) {
    std::ranges::sort(waiting);
    visit(cell, waiting);
    return;
  }
  const auto begin_of = [&](Index box) { return boxes[box]->offset[dim]; };
  const auto end_of = [&](Index box) { return begin_of(box) + boxes[box]->extent[dim]; };
  std::ranges::sort(waiting, {}, begin_of);

  std::vector<Index> active;
  auto next = waiting.begin();
  std::int64_t position = 0;
  while (next != waiting.end() || !active.empty()) {
    if (active.empty()) {
      position = begin_of(*next);
    }
    while (next != waiting.end() && begin_of(*next) == position) {
      active.push_back(*next++);
    }
    std::int64_t edge = end_of(std::ranges::min(active, {}, end_of));
    if (next != waiting.end()) {
      edge = std::min(edge, begin_of(*next));
    }
    cell.offset[dim] = position;
    cell.extent[dim] = edge - position;
    sweep(boxes, active, dim + 1, cell, visit);
    position = edge;
    std::erase_if(active, [&](Index box) { return end_of(box) == edge; });
  }
}

}  // namespace

std::optional<Box> intersection(const Box& one, const Box& other) {
  Box shared = one;
  for (std::size_t dim = 0; dim < one.extent.size(); ++dim) {
    const std::int64_t end =
        std::min(one.offset[dim] + one.extent[dim], other.offset[dim] + other.extent[dim]);
    shared.offset[dim] = std::max(one.offset[dim], other.offset[dim]);
    shared.extent[dim] = end - shared.offset[dim];
    if (shared.extent[dim] <= 0) {
      return std::nullopt;
    }
  }
  return shared;
}

Box relative_to(const Box& outer, Box box) {
  for (std::size_t dim = 0; dim < box.offset.size(); ++dim) {
    box.offset[dim] -= outer.offset[dim];
  }
  return box;
}

Box placed_in(const Box& outer, Box box) {
  for (std::size_t dim = 0; dim < box.offset.size(); ++dim) {
    box.offset[dim] += outer.offset[dim];
  }
  return box;
}

void overlay(std::span<const Box* const> boxes, const CellVisitor& visit) {
  std::vector<Index> solid;
  for (Index box = 0; box < boxes.size(); ++box) {
    if (boxes[box]->extent.elements() > 0) {
      solid.push_back(box);
    }
  }
  if (!solid.empty()) {
    Box cell = *boxes[solid.front()];
    sweep(boxes, std::move(solid), 0, cell, visit);
  }
}

void overlay(const std::vector<Box>& boxes, const CellVisitor& visit) {
  std::vector<const Box*> pointers;
  pointers.reserve(boxes.size());
  for (const Box& box : boxes) {
    pointers.push_back(&box);
  }
  overlay(pointers, visit);
}

Box local_box(const Part& part) {
  Box box{.offset = part.at, .extent = {}};
  while (box.extent.size() + part.box.extent.size() < part.at.size()) {
    box.extent.push_back(1);
  }
  for (const std::int64_t size : part.box.extent) {
    box.extent.push_back(size);
  }
  return box;
}

void check_tiling(const LocalTensor& local) {
  std::vector<Box> tiles = local.padding;
  std::ranges::transform(local.parts, std::back_inserter(tiles), local_box);
  const auto name_of = [&](Index tile) {
    return tile < local.padding.size() ? "padding"
                                       : local.parts[tile - local.padding.size()].tensor.name;
  };

  for (Index tile = 0; tile < tiles.size(); ++tile) {
    if (!fits(tiles[tile], local.spec.shape)) {
      throw UsageError(text(local.spec.name, " has shape ", local.spec.shape, ", so ",
                            name_of(tile), " of shape ", tiles[tile].extent, " cannot lie at ",
                            tiles[tile].offset));
    }
  }
  tiles.push_back(Box::whole(local.spec.shape));

  overlay(tiles, [&](const Box& cell, std::span<const Index> inside) {
    if (inside.size() == 1) {
      throw UsageError(text("nothing would write ", local.spec.name, cell,
                            "; add a part for it, or declare it as padding"));
    }
    if (inside.size() > 2) {
      throw UsageError(text(local.spec.name, cell, " is covered by both ", name_of(inside[0]),
                            " and ", name_of(inside[1])));
    }
  });
}

}  // namespace weightcast::plan
