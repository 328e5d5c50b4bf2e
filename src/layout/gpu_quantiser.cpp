#include "layout/gpu_quantiser.hpp"

#include <algorithm>
#include <bit>
#include <limits>
#include <utility>

#include "base/tensor.hpp"
#include "base/text.hpp"
#include "layout/gpu_launch.hpp"
#include "layout/host.hpp"
#include "layout/matrices.hpp"
#include "layout/scales.hpp"
#include "layout/views.hpp"
#include "plan/boxes.hpp"
#include "weightcast/error.hpp"

namespace weightcast::layouts {
namespace {

using kernels::QuantiseWindow;
using Task = QuantiseWindow::Task;

constexpr std::int64_t kFlagsPerTensor = 4096;
/// Each tensor of zeros is twice as large as the one before, within these numbers of elements.
constexpr std::int64_t kLeastZeros = std::int64_t{1} << 12U;
constexpr std::int64_t kMostZeros = std::int64_t{1} << 20U;
/// Floats that had to be copied are launched, and so freed, once they take this many bytes.
constexpr std::int64_t kMostCopiedBytes = std::int64_t{64} << 20U;

thread_local GpuQuantiser* quantiser_in_scope = nullptr;

kernels::Cell cell_of(std::int64_t row, std::int64_t column) {
  const auto bounded = [](std::int64_t it) {
    return static_cast<unsigned>(std::clamp<std::int64_t>(it, 0, QuantiseWindow::kAll));
  };
  return {bounded(row), bounded(column)};
}

std::int64_t matrices_of(const Shape& shape) { return shape.size() == 3 ? shape[0] : 1; }

kernels::StackStrides strides_in_bytes(const Shape& strides, DType dtype) {
  const std::int64_t size = size_of(dtype);
  return {strides.size() == 3 ? strides[0] * size : 0, rows_of(strides) * size,
          columns_of(strides) * size};
}

/// A window over a box, which reads and writes nothing yet.
QuantiseWindow window_over(const plan::Recipe& recipe, const Box& box) {
  const Block block = recipe.encoding.quantisation.block;
  const kernels::Cell sides = cell_of(block.rows, block.columns);
  return {.matrices = static_cast<unsigned>(matrices_of(box.extent)),
          .extent = cell_of(rows_of(box.extent), columns_of(box.extent)),
          .block_rows = kernels::Divisor::of(sides.row),
          .block_columns = kernels::Divisor::of(sides.column)};
}

/// Points a window at its elements of `largest`, which has one for each whole row or matrix.
void set_largest(QuantiseWindow& window, const at::Tensor& largest, const Box& box) {
  window.largest_strides = strides_in_bytes(largest.strides(), DType::float32);
  const std::int64_t matrix = box.offset.size() == 3 ? box.offset[0] : 0;
  window.largest = static_cast<std::byte*>(largest.data_ptr()) +
                   (matrix * window.largest_strides.matrix) +
                   (rows_of(box.offset) / window.block_rows.value * window.largest_strides.row);
}

/// The output as the window over `box` sees it.
kernels::QuantisedOutput output_from(const plan::Recipe& recipe, const GpuQuantiser::Output* output,
                                     const Box& box) {
  if (output == nullptr) {
    return {};
  }
  const Box& crop = output->crop.box;
  const Shape corner = in_blocks(box.offset, recipe.coding(output->crop.output).step());
  const std::int64_t size = size_of(output->dtype);
  std::int64_t base = 0;
  for (std::size_t dim = 0; dim < corner.size(); ++dim) {
    base += (corner[dim] - crop.offset[dim]) * output->strides[dim] * size;
  }
  const std::int64_t top = rows_of(crop.offset) - rows_of(corner);
  const std::int64_t left = columns_of(crop.offset) - columns_of(corner);
  const bool is_whole = output->count == crop.extent.elements();
  return {.origin = output->origin,
          .base = base,
          .strides = strides_in_bytes(output->strides, output->dtype),
          .from = cell_of(top, left),
          .to = cell_of(top + rows_of(crop.extent), left + columns_of(crop.extent)),
          .begin = output->first * size,
          .end = is_whole ? std::numeric_limits<std::int64_t>::max()
                          : (output->first + output->count) * size,
          .key = output->key,
          .dtype = output->dtype};
}

/// The rows of the crop's window that the run needs, numbered consecutively across its matrices.
std::pair<std::int64_t, std::int64_t> rows_needed(const plan::Coding& coding, const Shape& shape,
                                                  const GpuQuantiser::Output& output) {
  const Box& crop = output.crop.box;
  const Box window = window_of(coding, crop, shape);
  const auto rows_for = [&](std::int64_t element) {
    const std::int64_t row = element / columns_of(crop.extent);
    const Box own = plan::relative_to(
        window, window_of(coding, boxes_of_rows(crop, row, row + 1).front(), shape));
    const std::int64_t top =
        (row / rows_of(crop.extent) * rows_of(window.extent)) + rows_of(own.offset);
    return std::pair(top, top + rows_of(own.extent));
  };
  return {rows_for(output.first).first, rows_for(output.first + output.count - 1).second};
}

void launch_all(int gpu, std::span<const QuantiseWindow> windows) {
  while (!windows.empty()) {
    kernels::QuantiseLaunch kernel;
    for (; !windows.empty() && kernel.size < kernels::QuantiseLaunch::kMostWindows;
         windows = windows.subspan(1)) {
      kernel.add(windows.front());
    }
    launch_on(gpu, kernel);
  }
}

}  // namespace

GpuQuantiser::Output GpuQuantiser::Output::packed(const plan::Crop& crop, DType dtype,
                                                  std::byte* start, std::int64_t first,
                                                  std::int64_t count, std::uint64_t key) {
  Shape strides = crop.box.extent;
  for (std::int64_t dim = std::ssize(strides) - 1, step = 1; dim >= 0; --dim) {
    step *= std::exchange(strides[dim], step);
  }
  // The crop may begin in an earlier bucket, so its origin is never dereferenced.
  const std::uintptr_t origin = std::bit_cast<std::uintptr_t>(start) - (first * size_of(dtype));
  return {crop, dtype, std::bit_cast<std::byte*>(origin), strides, first, count, key};
}

GpuQuantiser::Scope::Scope(GpuQuantiser& quantiser)
    : outer_(std::exchange(quantiser_in_scope, &quantiser)) {}

GpuQuantiser::Scope::~Scope() { quantiser_in_scope = outer_; }

void GpuQuantiser::use(const std::function<void(GpuQuantiser&)>& work) {
  GpuQuantiser own;
  GpuQuantiser& quantiser = quantiser_in_scope != nullptr ? *quantiser_in_scope : own;
  try {
    work(quantiser);
  } catch (...) {
    quantiser.finding_.clear();  // their tensors are about to go
    quantiser.writing_.clear();
    throw;
  }
  quantiser.launch();
  own.check();
}

GpuQuantiser::GpuQuantiser() = default;
GpuQuantiser::~GpuQuantiser() = default;

bool GpuQuantiser::takes(const plan::Recipe& recipe, at::Device device, const Shape& shape) const {
  if (!device.is_cuda() || device != device_.value_or(device) || !has_gpu_kernels() ||
      AtenOnly::is_on() || std::ranges::max(shape) >= QuantiseWindow::kAll) {
    return false;
  }
  const DType codes = recipe.coding(plan::Output::values).dtype();
  return (codes == DType::float8_e4m3fn || codes == DType::int8) &&
         recipe.encoding.quantisation.block.columns % kernels::FloatTile::kStrip == 0;
}

bool GpuQuantiser::takes(const plan::Recipe& recipe, const Floats& floats,
                         std::span<const plan::Crop> crops, const Tensors& to) const {
  for (std::size_t index = 0; index < crops.size(); ++index) {
    const DType made = recipe.coding(crops[index].output).dtype();
    const DType wanted = to_dtype(to[index].scalar_type());
    if (to[index].device() != floats.device ||
        (made != wanted && !(is_wide_float(made) && is_wide_float(wanted)))) {
      return false;
    }
  }
  return takes(recipe, floats.device, floats.shape());
}

at::Tensor GpuQuantiser::find_largest(const plan::Recipe& recipe,
                                      std::span<const Floats> partners) {
  device_ = partners.front().device;
  at::Tensor largest = take_zeros(
      in_blocks(recipe.oriented(partners.front().shape()), recipe.encoding.quantisation.block));
  for (const Floats& floats : partners) {
    read(recipe, floats, Box::whole(recipe.oriented(floats.shape())),
         [&](const Box& box, QuantiseWindow window) {
           window.task = Task::find_largest;
           set_largest(window, largest, box);
           add(recipe, floats, box, window);
         });
  }
  return largest;
}

void GpuQuantiser::quantise(const plan::Recipe& recipe, const Floats& floats,
                            const at::Tensor& largest, std::span<const plan::Crop> crops,
                            const Tensors& to) {
  std::vector<Output> outputs;
  for (std::size_t index = 0; index < crops.size(); ++index) {
    const at::Tensor& tensor = to[index];
    outputs.push_back({crops[index], to_dtype(tensor.scalar_type()),
                       static_cast<std::byte*>(tensor.data_ptr()), tensor.strides(), 0,
                       tensor.numel()});
  }
  quantise(recipe, floats, largest, outputs);
}

void GpuQuantiser::quantise(const plan::Recipe& recipe, const Floats& floats,
                            const at::Tensor& largest, std::span<const Output> outputs,
                            std::uint64_t* sum) {
  device_ = floats.device;
  const at::Tensor on_gpu = largest.defined() ? largest.to(floats.device, at::kFloat) : largest;
  const auto window_for = [&](const Output& it) {
    return window_of(recipe.coding(it.crop.output), it.crop.box, recipe.oriented(floats.shape()));
  };
  std::vector<std::pair<Box, Pair>> pairs;
  for (const Output& output : outputs) {
    const auto side = output.crop.output == plan::Output::values ? &Pair::codes : &Pair::scales;
    const Box window = window_for(output);
    const auto open = std::ranges::find_if(
        pairs, [&](const auto& it) { return it.first == window && it.second.*side == nullptr; });
    (open != pairs.end() ? *open : pairs.emplace_back(window, Pair())).second.*side = &output;
  }
  for (const auto& [window, pair] : pairs) {
    quantise_pair(recipe, floats, on_gpu, pair, sum);
  }
  held_.push_back(on_gpu);
}

void GpuQuantiser::quantise_pair(const plan::Recipe& recipe, const Floats& floats,
                                 const at::Tensor& largest, Pair pair, std::uint64_t* sum) {
  const Shape shape = recipe.oriented(floats.shape());
  Box all;
  std::int64_t begin = std::numeric_limits<std::int64_t>::max();
  std::int64_t end = 0;
  std::uint64_t length_terms = 0;
  for (const Output* output : {pair.codes, pair.scales}) {
    if (output != nullptr) {
      const plan::Coding coding = recipe.coding(output->crop.output);
      all = window_of(coding, output->crop.box, shape);
      const auto [top, bottom] = rows_needed(coding, shape, *output);
      begin = std::min(begin, top);
      end = std::max(end, bottom);
      const auto size = static_cast<std::uint8_t>(size_of(output->dtype));
      length_terms +=
          output->key * kernels::length_term(
                            {.first = output->first, .count = output->count, .packed_size = size});
    }
  }

  const Block block = recipe.encoding.quantisation.block;
  const kernels::CodeRule rule = rule_of(recipe.encoding).value();
  const Block tile{kernels::FloatTile::rows_for(rule.weight), kernels::FloatTile::kColumns};
  const auto write = [&](const Box& box, QuantiseWindow window) {
    if (largest.defined()) {
      set_largest(window, largest, box);
    } else if (block != tile) {
      const at::Tensor own = take_zeros(in_blocks(box.extent, block));
      window.task = Task::find_largest;
      set_largest(window, own, Box::whole(box.extent));
      add(recipe, floats, box, window);
    }
    window.task = block == tile ? Task::by_tile : Task::by_largest;
    window.rule = rule;
    window.codes = output_from(recipe, pair.codes, box);
    window.scales = output_from(recipe, pair.scales, box);
    window.sum = sum;
    window.constant = std::exchange(length_terms, 0);
    add(recipe, floats, box, window);
  };
  for (const Box& box : boxes_of_rows(all, begin, end)) {
    if (largest.defined() && pair.codes == nullptr) {
      write(box, window_over(recipe, box));
    } else {
      read(recipe, floats, box, write);
    }
  }
}

void GpuQuantiser::read(const plan::Recipe& recipe, const Floats& floats, const Box& box,
                        const std::function<void(const Box&, QuantiseWindow)>& visit) {
  const auto is_readable = [&](const at::Tensor& it) {
    return it.scalar_type() == at::kFloat || it.scalar_type() == to_scalar_type(floats.dtype());
  };
  const auto visit_in = [&](const Box& part, const at::Tensor& tensor) {
    QuantiseWindow window = window_over(recipe, part);
    window.held = to_dtype(tensor.scalar_type());
    window.rule.weight = floats.dtype();
    window.floats = static_cast<const std::byte*>(tensor.const_data_ptr());
    window.strides = strides_in_bytes(recipe.oriented(tensor.strides()), window.held);
    visit(part, window);
  };
  if (floats.in_place.defined() && is_readable(floats.in_place)) {
    visit_in(box, view_of(floats.in_place, recipe.oriented(box)));
    return;
  }
  for (const Box& slab : slab_boxes(box, floats.device, unit_of(recipe.encoding).rows)) {
    const at::Tensor given = floats.read(recipe.oriented(slab));
    held_.push_back(is_readable(given) ? given : given.to(to_scalar_type(floats.dtype())));
    copied_bytes_ += static_cast<std::int64_t>(held_.back().nbytes());
    visit_in(slab, at::Tensor(held_.back()));
    if (copied_bytes_ >= kMostCopiedBytes) {
      launch();
    }
  }
}

void GpuQuantiser::add(const plan::Recipe& recipe, const Floats& floats, const Box& box,
                       QuantiseWindow window) {
  const std::int64_t index = std::ssize(flagged_);
  if (index == std::ssize(flags_) * kFlagsPerTensor) {
    flags_.push_back(allocate_tensor({"", DType::int64, {kFlagsPerTensor}}, floats.device).zero_());
  }
  window.flag = static_cast<std::uint64_t*>(flags_.back().data_ptr()) + (index % kFlagsPerTensor);
  flagged_.push_back({floats.local, recipe, box});
  (window.task == Task::find_largest ? finding_ : writing_).push_back(window);
}

at::Tensor GpuQuantiser::take_zeros(const Shape& shape) {
  const std::int64_t count = shape.elements();
  const std::int64_t size = zeros_.defined() ? zeros_.numel() : 0;
  if (zeros_taken_ + count > size) {
    const std::int64_t next = std::max(count, std::clamp(2 * size, kLeastZeros, kMostZeros));
    zeros_ = allocate_tensor({"", DType::float32, {next}}, device_.value()).zero_();
    zeros_taken_ = 0;
  }
  held_.push_back(zeros_.narrow(0, zeros_taken_, count).view(shape));
  zeros_taken_ += count;
  return held_.back();
}

void GpuQuantiser::launch() {
  const Tensors held = std::exchange(held_, {});  // torch frees them in the stream's order
  const Windows finding = std::exchange(finding_, {});
  const Windows writing = std::exchange(writing_, {});
  copied_bytes_ = 0;
  if (device_) {
    launch_all(device_->index(), finding);
    launch_all(device_->index(), writing);
  }
}

void GpuQuantiser::check() {
  const Tensors flags = std::exchange(flags_, {});
  const std::vector<Flagged> flagged = std::exchange(flagged_, {});
  at::Tensor fetched;
  for (std::int64_t index = 0; index < std::ssize(flagged); ++index) {
    if (index % kFlagsPerTensor == 0) {
      fetched = flags[index / kFlagsPerTensor].cpu();
    }
    const kernels::NonFiniteFlag flag{
        static_cast<const std::uint64_t*>(fetched.const_data_ptr())[index % kFlagsPerTensor]};
    const auto& [local, recipe, window] = flagged[index];
    if (flag.bits == kernels::NonFiniteFlag::kInLargest) {
      throw UsageError(text(local->spec.name, " shares its scale with a value that is infinite in ",
                            local->spec.dtype, ", which cannot be quantised; send finite weights"));
    }
    if (flag.bits != 0) {
      Shape position = window.offset;
      for (std::int64_t dim = std::ssize(position) - 1, left = flag.element(); dim >= 0; --dim) {
        position[dim] += left % window.extent[dim];
        left /= window.extent[dim];
      }
      refuse_element(*local, recipe.oriented(position), flag.is_nan());
    }
  }
}

}  // namespace weightcast::layouts
