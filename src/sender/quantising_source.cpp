#include "sender/quantising_source.hpp"

#include <c10/core/InferenceMode.h>

#include <algorithm>
#include <bit>

#include "binding/user_code.hpp"
#include "layout/matrices.hpp"
#include "layout/quantiser.hpp"
#include "layout/views.hpp"
#include "plan/boxes.hpp"

namespace weightcast::sender {
namespace {

using plan::columns_of;
using plan::rows_of;

bool are_of_one_piece(const plan::Copy& one, const plan::Copy& other) {
  return one.coding == other.coding && one.entry == other.entry && one.box == other.box;
}

/// Up to `count` rows of one matrix in `box`, from row `first`.
Box rows_in(Box box, std::int64_t matrix, std::int64_t first, std::int64_t count) {
  const std::size_t dim = box.extent.size() - 2;
  if (dim == 1) {
    box.offset[0] += matrix;
    box.extent[0] = 1;
  }
  box.offset[dim] += first;
  box.extent[dim] = std::min(count, box.extent[dim] - first);
  return box;
}

/// `box` of a part, as a local tensor of its own.
LocalTensor local_of(Part part, const Box& box, DType dtype) {
  part.box = plan::placed_in(part.box, box);
  return {{part.tensor.name, dtype, box.extent}, {part}};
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
    if (const std::optional<plan::Coding> coding = copy.coding) {
      const auto make = [&] { last_ = cover(source, copy, *coding); };
      run_user_code(rank_, make, "quantising ", source.part(copy.entry).tensor.name);
      scratch_.push_back(last_.memory);
      bound.push_back(bind_run(copy, last_.memory, last_.begin * last_.memory.size(1)));
    } else {
      bound.push_back(source.bind(copy));
    }
  }
  return bound;
}

QuantisingSource::Rows QuantisingSource::cover(const Source& source, const plan::Copy& copy,
                                               plan::Coding coding) const {
  const Shape extent = plan::in_blocks(copy.box.extent, coding.step());
  const std::int64_t height = rows_of(extent);
  const std::int64_t band = coding.band_rows();
  const std::int64_t top = copy.first / columns_of(extent);
  const std::int64_t bottom = (copy.first + copy.count - 1) / columns_of(extent);
  const auto band_of = [&](std::int64_t row) { return row - (row % height % band); };
  Rows rows{copy, band_of(top), std::min(band_of(bottom) + band, (bottom / height + 1) * height)};

  const bool overlaps =
      are_of_one_piece(copy, last_.copy) && last_.begin <= rows.begin && rows.begin < last_.end;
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
  quantise(source, rows, coding, overlaps ? last_.end : rows.begin);
  return rows;
}

void QuantisingSource::quantise(const Source& source, const Rows& rows, plan::Coding coding,
                                std::int64_t first) {
  const plan::Copy& copy = rows.copy;
  const Part& part = source.part(copy.entry);
  const std::int64_t step = coding.step().rows;
  const std::int64_t height = plan::divide_up(rows_of(copy.box.extent), step);
  // Work on one slab at a time, to bound the temporary copy that a cast makes.
  const std::int64_t most = layouts::slab_rows(rows.memory.device(), columns_of(copy.box.extent),
                                               coding.encoding.block().rows);
  for (std::int64_t row = first; row < rows.end;) {
    const std::int64_t count = std::min({most / step, height - (row % height), rows.end - row});
    const Box box = rows_in(copy.box, row / height, row % height * step, count * step);
    const at::Tensor weight =
        source.values(copy.entry, box).to(to_scalar_type(coding.encoding.dtype));
    if (!layouts::quantise(coding, weight, rows.memory.narrow(0, row - rows.begin, count))) {
      layouts::refuse_non_finite(local_of(part, box, coding.encoding.dtype), weight);
    }
    row += count;
  }
}

}  // namespace weightcast::sender
