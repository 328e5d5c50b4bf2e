#include "layout/box_quantiser.hpp"

#include <algorithm>

#include "base/text.hpp"
#include "layout/formats.hpp"
#include "layout/matrices.hpp"
#include "layout/views.hpp"
#include "plan/boxes.hpp"
#include "weightcast/error.hpp"

namespace weightcast::layouts {
namespace {

/// A box of the floats, in the quantiser's coordinates.
at::Tensor read_oriented(const plan::Recipe& recipe, const Floats& floats, const Box& box) {
  at::Tensor read = floats.read(recipe.oriented(box)).to(to_scalar_type(floats.dtype()));
  if (!recipe.transposed) {
    return read;
  }
  at::Tensor turned = read.new_empty(box.extent);
  copy_matrices(turned, read.mT());
  return turned;
}

[[noreturn]] void refuse_floats(const Floats& floats) {
  for (const Box& slab : slab_boxes(Box::whole(floats.shape()), floats.device, 1)) {
    const at::Tensor weight = floats.read(slab).to(to_scalar_type(floats.dtype()));
    if (!weight.isfinite().all().item<bool>()) {
      refuse_non_finite(*floats.local, weight, slab.offset);
    }
  }
  throw UsageError(text(floats.local->spec.name, " changed while it was being quantised"));
}

/// What one element of `find_largest`'s result covers, in the quantiser's coordinates.
plan::Block largest_step(const plan::Recipe& recipe) {
  return plan::Recipe{recipe.encoding}.span();
}

at::Tensor largest_of_one(const plan::Recipe& recipe, const Floats& floats) {
  const Box all = Box::whole(recipe.oriented(floats.shape()));
  at::Tensor rows = allocate_tensor(
      {"", DType::float32, plan::in_blocks(all.extent, plan::kChannel)}, floats.device);
  for (const Box& slab : slab_boxes(all, floats.device, 1)) {
    const at::Tensor weight = stacked(read_oriented(recipe, floats, slab));
    stacked(view_of(rows, plan::in_blocks(slab, plan::kChannel)))
        .copy_(largest_magnitudes(weight, {1, weight.size(2)}));
  }
  if (!are_finite(rows)) {
    refuse_floats(floats);
  }
  return largest_step(recipe) == plan::kChannel ? rows : rows.amax(-2, true);
}

/// The elements of `largest` that a slab needs.
at::Tensor largest_over(const plan::Recipe& recipe, const at::Tensor& largest, const Box& slab) {
  const plan::Block step = largest_step(recipe);
  Box box = plan::in_blocks(slab, step);
  const std::size_t dim = box.offset.size() - 2;
  box.offset[dim] = slab.offset[dim] / step.rows;
  box.offset[dim + 1] = 0;
  return view_of(largest, box).reshape(-1);
}

}  // namespace

at::Tensor find_largest(const plan::Recipe& recipe, std::span<const Floats> partners,
                        GpuQuantiser& gpu) {
  at::Tensor largest;
  if (largest_step(recipe).columns != plan::Block::kAll) {
    return largest;
  }
  if (std::ranges::all_of(partners, [&](const Floats& it) { return gpu.takes(recipe, it); })) {
    return gpu.find_largest(recipe, partners);
  }
  for (const Floats& floats : partners) {
    const at::Tensor own = largest_of_one(recipe, floats);
    largest = largest.defined() ? largest.maximum(own.to(largest.device())) : own;
  }
  return largest;
}

void quantise_crop(const plan::Recipe& recipe, const Floats& floats, const at::Tensor& largest,
                   const plan::Crop& crop, const at::Tensor& to) {
  const plan::Coding coding = recipe.coding(crop.output);
  const plan::Block step = coding.step();
  const Box window = window_of(coding, crop.box, recipe.oriented(floats.shape()));
  for (const Box& slab : slab_boxes(window, floats.device, unit_of(recipe.encoding).rows)) {
    const Box made = plan::in_blocks(slab, step);
    const Box share = plan::intersection(made, crop.box).value();
    const at::Tensor place = view_of(to, plan::relative_to(crop.box, share));
    const bool is_direct = share == made && to.scalar_type() == to_scalar_type(coding.dtype()) &&
                           to.device() == floats.device;
    const at::Tensor output =
        is_direct ? place : allocate_tensor({"", coding.dtype(), made.extent}, floats.device);
    if (!quantise(coding, read_oriented(recipe, floats, slab), output,
                  largest.defined() ? largest_over(recipe, largest, slab) : largest)) {
      refuse_floats(floats);
    }
    if (!is_direct) {
      place.copy_(view_of(output, plan::relative_to(made, share)));
    }
  }
}

void quantise_crops(const plan::Recipe& recipe, const Floats& floats, const at::Tensor& largest,
                    std::span<const plan::Crop> crops, const Tensors& to, GpuQuantiser& gpu) {
  if (gpu.takes(recipe, floats, crops, to)) {
    gpu.quantise(recipe, floats, largest, crops, to);
    return;
  }
  gpu.launch();  // which may have yet to find `largest`
  const auto is_all_of = [&](std::size_t index, plan::Output output) {
    return crops[index] ==
               plan::Crop{output, recipe.output_of(output, Box::whole(floats.shape()))} &&
           to[index].scalar_type() == to_scalar_type(recipe.coding(output).dtype()) &&
           to[index].device() == floats.device;
  };
  if (!largest.defined() && !recipe.transposed && crops.size() == 2 &&
      is_all_of(0, plan::Output::values) && is_all_of(1, plan::Output::scales)) {
    if (!quantise_all(recipe.encoding, read_oriented(recipe, floats, Box::whole(floats.shape())),
                      to)) {
      refuse_floats(floats);
    }
    return;
  }
  for (std::size_t index = 0; index < crops.size(); ++index) {
    quantise_crop(recipe, floats, largest, crops[index], to[index]);
  }
}

}  // namespace weightcast::layouts
