// The floats that a quantiser reads, and which of them an output needs.
#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "plan/recipe.hpp"
#include "weightcast/layout.hpp"

namespace weightcast::layouts {

/// Floats that make up whole spans of a recipe, as in `plan::Recipe::span`.
struct Floats {
  /// Its spec has their shape, and the dtype to which they are cast first. It names them in errors.
  std::shared_ptr<const LocalTensor> local;
  at::Device device;
  std::function<at::Tensor(const Box&)> read;
  at::Tensor in_place = {};  ///< all of them, if reading them needs no copy

  /// Returns the floats that `tensor` holds.
  [[nodiscard]] static Floats of(LocalTensor local, const at::Tensor& tensor);

  [[nodiscard]] const Shape& shape() const { return local->spec.shape; }
  [[nodiscard]] DType dtype() const { return local->spec.dtype; }
};

/// A box of a part, relative to the part's own, as a tensor of `dtype`.
[[nodiscard]] LocalTensor local_tensor_of(const Part& part, const Box& box, DType dtype);

// The boxes below are in the quantiser's coordinates.

/// The floats that are quantised together, once the largest magnitudes of whole rows and matrices
/// are known.
[[nodiscard]] plan::Block unit_of(const plan::Encoding& encoding);

/// The whole units that give a box of an output, in floats of `shape`. A scale for a whole row or
/// matrix follows from the largest magnitude alone, so one element stands for it.
[[nodiscard]] Box window_of(const plan::Coding& coding, const Box& box, const Shape& shape);

/// Cuts a box into boxes of whole rows whose temporaries do not matter. Each starts a multiple of
/// `row_step` below the box's first row.
[[nodiscard]] std::vector<Box> slab_boxes(const Box& box, at::Device device, std::int64_t row_step);

/// Cuts rows `begin` to `end` of a box, numbered consecutively across its matrices, into the end of
/// one matrix, some whole matrices, and the start of another.
[[nodiscard]] std::vector<Box> boxes_of_rows(const Box& box, std::int64_t begin, std::int64_t end);

}  // namespace weightcast::layouts
