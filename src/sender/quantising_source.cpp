#include "sender/quantising_source.hpp"

#include <c10/core/InferenceMode.h>

#include <algorithm>
#include <bit>

#include "binding/user_code.hpp"
#include "layout/box_quantiser.hpp"
#include "layout/views.hpp"

namespace weightcast::sender {
namespace {

using plan::columns_of;
using plan::rows_of;

bool have_same_floats(const plan::Copy& one, const plan::Copy& other) {
  return one.entry == other.entry && one.box == other.box &&
         one.quantised->recipe == other.quantised->recipe &&
         one.quantised->partners == other.quantised->partners;
}

layouts::Floats floats_in(const Source& source, plan::Index entry, const Box& box, DType dtype) {
  return {&source.part(entry), box, dtype, source.device(entry),
          [&source, entry](const Box& slab) { return source.values(entry, slab); }};
}

layouts::Floats floats_of(const Source& source, const plan::Copy& copy) {
  return floats_in(source, copy.entry, copy.box, copy.quantised->recipe.encoding.dtype);
}

/// `count` rows of one matrix in `box`, from row `first`.
Box rows_in(Box box, std::int64_t matrix, std::int64_t first, std::int64_t count) {
  const std::size_t dim = box.extent.size() - 2;
  if (dim == 1) {
    box.offset[0] += matrix;
    box.extent[0] = 1;
  }
  box.offset[dim] += first;
  box.extent[dim] = count;
  return box;
}

/// The copy's run, in memory that holds its box from element `first` on.
BoundCopy bind_run(const plan::Copy& copy, const at::Tensor& memory, std::int64_t first) {
  const DType dtype = to_dtype(memory.scalar_type());
  // Digests depend on the position in the box, so compute its origin, which is never dereferenced.
  const std::uintptr_t origin =
      std::bit_cast<std::uintptr_t>(memory.data_ptr()) - (first * size_of(dtype));
  return {kernels::make_copy(std::bit_cast<std::byte*>(origin), {1}, dtype, dtype,
                             {{copy.first + copy.count}, copy.first, copy.count, copy.offset}),
          memory.is_cuda() ? device::Memory::gpu : device::Memory::host};
}

}  // namespace

std::vector<BoundCopy> QuantisingSource::bind(const Source& source,
                                              std::span<const plan::Copy> copies) {
  scratch_.clear();
  std::vector<BoundCopy> bound;
  bound.reserve(copies.size());
  for (const plan::Copy& copy : copies) {
    if (copy.quantised) {
      const auto make = [&] { last_ = cover(source, copy); };
      run_user_code(rank_, make, "quantising ", source.part(copy.entry).tensor.name);
      scratch_.push_back(last_.memory);
      bound.push_back(bind_run(copy, last_.memory, last_.begin * last_.memory.size(1)));
    } else {
      bound.push_back(source.bind(copy));
    }
    source.finish(copy);
  }
  return bound;
}

QuantisingSource::Rows QuantisingSource::cover(const Source& source, const plan::Copy& copy) {
  const plan::Coding coding = copy.quantised->coding();
  const auto& [offset, extent] = copy.quantised->crop.box;
  const std::int64_t height = rows_of(extent);
  const std::int64_t band = coding.band_rows();
  const std::int64_t top = copy.first / columns_of(extent);
  const std::int64_t bottom = (copy.first + copy.count - 1) / columns_of(extent);
  // A crop may begin or end inside a band.
  const auto band_of = [&](std::int64_t row) {
    return row - ((rows_of(offset) + (row % height)) % band);
  };
  Rows rows{copy, std::max(band_of(top), top / height * height),
            std::min(band_of(bottom) + band, (bottom / height + 1) * height)};

  const bool overlaps = last_.copy.quantised && have_same_floats(copy, last_.copy) &&
                        copy.quantised->crop == last_.copy.quantised->crop &&
                        last_.begin <= rows.begin && rows.begin < last_.end;
  if (overlaps && rows.end <= last_.end) {
    return last_;
  }
  const c10::InferenceMode inference;
  rows.memory = allocate_tensor({"", coding.dtype(), {rows.end - rows.begin, columns_of(extent)}},
                                source.device(copy.entry));
  if (overlaps) {
    const at::Tensor kept = last_.memory.slice(0, rows.begin - last_.begin);
    rows.memory.narrow(0, 0, kept.size(0)).copy_(kept);
  }
  quantise(source, rows, overlaps ? last_.end : rows.begin);
  return rows;
}

void QuantisingSource::quantise(const Source& source, const Rows& rows, std::int64_t first) {
  const plan::QuantisedBox& quantised = *rows.copy.quantised;
  const at::Tensor largest = largest_of(source, rows.copy);
  const layouts::Floats floats = floats_of(source, rows.copy);
  const std::int64_t height = rows_of(quantised.crop.box.extent);
  for (std::int64_t row = first; row < rows.end;) {
    const std::int64_t count = std::min(height - (row % height), rows.end - row);
    const Box box = rows_in(quantised.crop.box, row / height, row % height, count);
    layouts::quantise_crop(quantised.recipe, floats, largest, {quantised.crop.output, box},
                           rows.memory.narrow(0, row - rows.begin, count).view(box.extent));
    row += count;
  }
}

at::Tensor QuantisingSource::largest_of(const Source& source, const plan::Copy& copy) {
  for (auto [it, end] = largest_.equal_range(copy.entry); it != end; ++it) {
    if (have_same_floats(copy, it->second.copy)) {
      return it->second.values;
    }
  }
  std::vector partners{floats_of(source, copy)};
  for (const auto& [entry, box] : copy.quantised->partners) {
    partners.push_back(floats_in(source, entry, box, source.part(entry).tensor.dtype));
  }
  at::Tensor largest = layouts::find_largest(copy.quantised->recipe, partners);
  if (largest.defined()) {
    largest_.emplace(copy.entry, Largest{copy, largest});
  }
  return largest;
}

}  // namespace weightcast::sender
