// Seeded random shapes and shardings.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <random>
#include <vector>

#include "weightcast/tensor.hpp"

namespace weightcast::test {

class Dice {
 public:
  explicit Dice(std::uint64_t seed) : engine_(seed) {}

  /// Both ends included.
  int between(std::int64_t least, std::int64_t most) {
    return static_cast<int>(least + static_cast<std::int64_t>(engine_() % (most - least + 1)));
  }
  bool one_in(int chances) { return between(1, chances) == 1; }
  template <typename T>
  T pick(const std::vector<T>& choices) {
    return choices[between(0, std::ssize(choices) - 1)];
  }

  /// Of up to four dimensions, and now and then empty.
  Shape shape() {
    Shape shape;
    for (int dims = between(0, 4); dims > 0; --dims) {
      shape.push_back(one_in(25) ? 0 : between(1, 7));
    }
    return shape;
  }

  Box box_in(const Shape& shape) {
    Box box = Box::whole(shape);
    for (std::size_t dim = 0; dim < shape.size(); ++dim) {
      if (shape[dim] > 0 && one_in(2)) {
        box.offset[dim] = between(0, shape[dim] - 1);
        box.extent[dim] = between(1, shape[dim] - box.offset[dim]);
      }
    }
    return box;
  }

  /// Disjoint boxes that make up the whole.
  std::vector<Box> partition(const Shape& shape) {
    std::vector<Box> boxes{Box::whole(shape)};
    for (int cuts = between(0, 4); cuts > 0 && !shape.empty(); --cuts) {
      Box& box = boxes[between(0, std::ssize(boxes) - 1)];
      const int dim = between(0, std::ssize(shape) - 1);
      const int cut = between(0, box.extent[dim]);
      Box rest = box;
      box.extent[dim] = cut;
      rest.offset[dim] += cut;
      rest.extent[dim] -= cut;
      boxes.push_back(rest);
    }
    return boxes;
  }

 private:
  std::mt19937_64 engine_;
};

}  // namespace weightcast::test
