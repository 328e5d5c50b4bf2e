// Makes any box of the codes or the scales of some floats, a slab at a time. Trainers and engines
// both quantise with this.
#pragma once

#include <functional>
#include <span>

#include "plan/recipe.hpp"
#include "weightcast/layout.hpp"

namespace weightcast::layouts {

/// Whole spans of a recipe, in one part of a tensor.
struct Floats {
  const Part* part;
  Box box;      ///< relative to the part's box, as is the argument of `read`
  DType dtype;  ///< to which they are cast first
  at::Device device;
  std::function<at::Tensor(const Box&)> read;
};

// The functions below throw UsageError, with its position, for a NaN or an infinity. They leave GPU
// work on the current stream.

/// The largest magnitude under each scale that covers a whole row or matrix, as float32 [.., N, 1]
/// or [.., 1, 1]. It is undefined if the recipe has no such scale. Partners share one.
[[nodiscard]] at::Tensor find_largest(const plan::Recipe& recipe, std::span<const Floats> partners);

/// Writes `crop` to `to`, which has its extent, and its dtype or one to which it can be cast.
void quantise_crop(const plan::Recipe& recipe, const Floats& floats, const at::Tensor& largest,
                   const plan::Crop& crop, const at::Tensor& to);

/// `quantise_crop` for several crops. It reads the floats once if the crops are all that they give.
void quantise_crops(const plan::Recipe& recipe, const Floats& floats, const at::Tensor& largest,
                    std::span<const plan::Crop> crops, const Tensors& to);

}  // namespace weightcast::layouts
