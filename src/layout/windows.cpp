#include "layout/windows.hpp"

#include <algorithm>
#include <utility>

#include "layout/matrices.hpp"
#include "layout/views.hpp"
#include "plan/boxes.hpp"

namespace weightcast::layouts {

Floats Floats::of(LocalTensor local, const at::Tensor& tensor) {
  return {std::make_shared<const LocalTensor>(std::move(local)), tensor.device(),
          [tensor](const Box& box) { return view_of(tensor, box); }, tensor};
}

LocalTensor local_tensor_of(const Part& part, const Box& box, DType dtype) {
  return {{part.tensor.name, dtype, box.extent},
          {{part.tensor, plan::placed_in(part.box, box), Shape::zeros(box.extent.size())}}};
}

plan::Block unit_of(const plan::Encoding& encoding) {
  return encoding.block() == plan::kChannel ? plan::Coding{encoding, plan::Output::values}.step()
                                            : encoding.block();
}

Box window_of(const plan::Coding& coding, const Box& box, const Shape& shape) {
  const plan::Block step = coding.step();
  Box window = plan::in_elements(box, step, shape);
  const std::size_t dim = shape.size() - 2;
  window.extent[dim] = step.rows == plan::Block::kAll ? 1 : window.extent[dim];
  window.extent[dim + 1] = step.columns == plan::Block::kAll ? 1 : window.extent[dim + 1];
  return plan::rounded_out(window, unit_of(coding.encoding), shape);
}

std::vector<Box> slab_boxes(const Box& box, at::Device device, std::int64_t row_step) {
  const std::size_t dim = box.extent.size() - 2;
  const std::int64_t height = box.extent[dim];
  const std::int64_t rows = slab_rows(device, plan::columns_of(box.extent), row_step);
  const std::int64_t depth = dim == 1 ? box.extent[0] : 1;
  const std::int64_t matrices = plan::divide_up(rows, height);
  std::vector<Box> boxes;
  for (std::int64_t matrix = 0; matrix < depth; matrix += matrices) {
    for (std::int64_t row = 0; row < height; row += rows) {
      Box& slab = boxes.emplace_back(box);
      if (dim == 1) {
        slab.offset[0] += matrix;
        slab.extent[0] = std::min(matrices, depth - matrix);
      }
      slab.offset[dim] += row;
      slab.extent[dim] = std::min(rows, height - row);
    }
  }
  return boxes;
}

std::vector<Box> boxes_of_rows(const Box& box, std::int64_t begin, std::int64_t end) {
  const std::size_t dim = box.extent.size() - 2;
  const std::int64_t height = box.extent[dim];
  std::vector<Box> boxes;
  while (begin < end) {
    const std::int64_t rows = std::min(height - (begin % height), end - begin);
    const std::int64_t matrices = rows == height ? (end - begin) / height : 1;
    Box& cut = boxes.emplace_back(box);
    if (dim == 1) {
      cut.offset[0] += begin / height;
      cut.extent[0] = matrices;
    }
    cut.offset[dim] += begin % height;
    cut.extent[dim] = rows;
    begin += matrices * rows;
  }
  return boxes;
}

}  // namespace weightcast::layouts
