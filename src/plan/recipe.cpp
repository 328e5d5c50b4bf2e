#include "plan/recipe.hpp"

#include <algorithm>
#include <utility>

#include "plan/boxes.hpp"

namespace weightcast::plan {
namespace {

/// Calls `visit` with the dimension of the rows and the block's height, then likewise for columns.
void for_each_side(const Box& box, Block block, const auto& visit) {
  visit(box.extent.size() - 2, block.rows);
  visit(box.extent.size() - 1, block.columns);
}

}  // namespace

Box rounded_out(Box box, Block block, const Shape& shape) {
  for_each_side(box, block, [&](std::size_t dim, std::int64_t side) {
    const std::int64_t end = divide_up(box.offset[dim] + box.extent[dim], side) * side;
    box.offset[dim] -= box.offset[dim] % side;
    box.extent[dim] = std::min(end, shape[dim]) - box.offset[dim];
  });
  return box;
}

Box in_blocks(const Box& box, Block block) {
  return {in_blocks(box.offset, block), in_blocks(box.extent, block)};
}

Box in_elements(Box box, Block block, const Shape& shape) {
  for_each_side(box, block, [&](std::size_t dim, std::int64_t side) {
    box.offset[dim] *= side;
    box.extent[dim] = std::min(box.extent[dim] * side, shape[dim] - box.offset[dim]);
  });
  return box;
}

Shape Recipe::oriented(Shape shape) const {
  if (transposed) {
    std::swap(shape[shape.size() - 2], shape[shape.size() - 1]);
  }
  return shape;
}

Block Recipe::span() const {
  const Quantisation& quantisation = encoding.quantisation;
  const Block block = quantisation.needs_largest() ? kWholeMatrix : quantisation.block;
  return transposed ? Block{block.columns, block.rows} : block;
}

bool Recipe::is_whole(const Box& box, const Box& outer) const {
  const Box inside = relative_to(outer, box);
  return rounded_out(inside, span(), outer.extent) == inside;
}

Box Recipe::output_of(Output output, const Box& floats) const {
  return in_blocks(oriented(floats), coding(output).step());
}

Box Recipe::floats_of(Output output, const Box& box, const Shape& shape) const {
  const Box covered = in_elements(box, coding(output).step(), oriented(shape));
  return rounded_out(oriented(covered), span(), shape);
}

Box matrices_at(const Box& box, const Shape& shape) {
  Box matrices = Box::whole(shape);
  if (shape.size() == 3) {
    matrices.offset[0] = box.offset[0];
    matrices.extent[0] = box.extent[0];
  }
  return matrices;
}

}  // namespace weightcast::plan
