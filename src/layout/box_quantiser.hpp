// Makes any box of the codes or the scales of some floats, a slab at a time. Trainers and engines
// both quantise with this.
#pragma once

#include <span>

#include "layout/gpu_quantiser.hpp"
#include "layout/windows.hpp"

namespace weightcast::layouts {

// The functions below pass to `gpu` the work that its kernel supports, and `gpu` reports a NaN or
// an infinity later. For other work they throw UsageError at once, with the value's position, and
// leave any GPU work on the current stream.

/// The largest magnitude under each scale that covers a whole row or matrix, as float32 [.., N, 1]
/// or [.., 1, 1]. It is undefined if the recipe has no such scale. Partners share one.
[[nodiscard]] at::Tensor find_largest(const plan::Recipe& recipe, std::span<const Floats> partners,
                                      GpuQuantiser& gpu);

/// Writes `crop` to `to`, which has its extent, and its dtype or one to which it can be cast. It
/// never uses the GPU's kernel, so whatever finds `largest` must have been launched.
void quantise_crop(const plan::Recipe& recipe, const Floats& floats, const at::Tensor& largest,
                   const plan::Crop& crop, const at::Tensor& to);

/// `quantise_crop` for several crops. It reads the floats once if the crops are all that they give.
void quantise_crops(const plan::Recipe& recipe, const Floats& floats, const at::Tensor& largest,
                    std::span<const plan::Crop> crops, const Tensors& to, GpuQuantiser& gpu);

}  // namespace weightcast::layouts
