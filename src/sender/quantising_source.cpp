#include "sender/quantising_source.hpp"

#include <c10/core/InferenceMode.h>

#include <algorithm>
#include <array>
#include <bit>
#include <optional>

#include "binding/user_code.hpp"
#include "layout/box_quantiser.hpp"
#include "layout/views.hpp"
#include "plan/boxes.hpp"

namespace weightcast::sender {
namespace {

using plan::columns_of;
using plan::rows_of;

bool have_same_floats(const plan::Copy& one, const plan::Copy& other) {
  return one.quantised && other.quantised && one.entry == other.entry && one.box == other.box &&
         one.quantised->recipe == other.quantised->recipe &&
         one.quantised->partners == other.quantised->partners;
}

layouts::Floats floats_in(const Source& source, plan::Index entry, const Box& box, DType dtype) {
  const Part& part = source.part(entry);
  layouts::Floats floats{
      std::make_shared<const LocalTensor>(layouts::local_tensor_of(part, box, dtype)),
      source.device(entry), [&source, entry, outer = box](const Box& slab) {
        return source.values(entry, plan::placed_in(outer, slab));
      }};
  const at::Tensor held = floats.device.is_cuda() ? source.held_values(entry, box) : at::Tensor();
  // The values must round to the declared dtype on their way.
  if (held.defined() &&
      (part.tensor.dtype == dtype || part.tensor.dtype == to_dtype(held.scalar_type()))) {
    floats.in_place = held;
  }
  return floats;
}

layouts::Floats floats_of(const Source& source, const plan::Copy& copy) {
  return floats_in(source, copy.entry, copy.box, copy.quantised->recipe.encoding.dtype);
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
  std::vector<BoundCopy> bound = make(source, copies, nullptr).copies;
  confirm_finite();
  return bound;
}

void QuantisingSource::pack(const Source& source, const plan::BucketOp& op, device::Slot& slot,
                            DigestSums& sums, std::uint64_t& sum, std::uint64_t& quantised) {
  // The host's runs reach a slot on the GPU in one copy, which overwrites what lies between them.
  std::optional<Bucket> bucket;
  if (std::ranges::any_of(op.packs, [&](auto& it) { return uses_kernel(source, it); }) &&
      std::ranges::all_of(op.packs, [&](auto& it) { return source.device(it.entry).is_cuda(); })) {
    const std::array<DigestSums::Share, 2> both{{{0, 1, &sum}, {0, 1, &quantised}}};
    bucket.emplace(Bucket{op, slot.data(), sums.gpu_digests(1, both)});
  }
  const Unwritten rest = make(source, op.packs, bucket ? &*bucket : nullptr);

  std::vector<DigestSums::Share> shares;
  for (std::size_t i = 0; i < rest.copies.size(); ++i) {
    const plan::Copy& copy = op.packs[rest.indices[i]];
    shares.push_back({i, key_of(op, copy), &sum});
    if (copy.quantised) {
      shares.push_back({i, key_of(op, copy), &quantised});
    }
  }
  sums.pack(slot, rest.copies, shares);  // even if it has none, so that the slot awaits the kernel
}

void QuantisingSource::confirm_finite() {
  run_user_code(rank_, [&] { gpu_.check(); }, "quantising");
}

bool QuantisingSource::uses_kernel(const Source& source, const plan::Copy& copy) const {
  return copy.quantised &&
         gpu_.takes(copy.quantised->recipe, source.device(copy.entry), copy.box.extent);
}

QuantisingSource::Unwritten QuantisingSource::make(const Source& source,
                                                   std::span<const plan::Copy> copies,
                                                   const Bucket* bucket) {
  scratch_.clear();
  Unwritten rest;
  rest.copies.reserve(copies.size());
  std::vector<layouts::GpuQuantiser::Output> outputs;  // of one box of floats
  for (std::size_t index = 0; index < copies.size(); ++index) {
    const plan::Copy& copy = copies[index];
    const auto quantising = [&](const auto& work) {
      const c10::InferenceMode inference;
      run_user_code(rank_, work, "quantising ", source.part(copy.entry).tensor.name);
    };
    if (uses_kernel(source, copy)) {
      quantising([&] { outputs.push_back(output_of(source, copy, bucket)); });
      if (bucket == nullptr) {
        rest.add(index, bind_run(copy, scratch_.back(), copy.first));
      }
      if (index + 1 < copies.size() && have_same_floats(copy, copies[index + 1])) {
        continue;  // Codes and their scales come from one reading.
      }
      quantising([&] {
        gpu_.quantise(copy.quantised->recipe, floats_of(source, copy), largest_of(source, copy),
                      outputs, bucket != nullptr ? bucket->sum : nullptr);
      });
      for (; !outputs.empty(); outputs.pop_back()) {
        source.finish(copy);
      }
      continue;
    }
    if (copy.quantised) {
      quantising([&] { last_ = cover(source, copy); });
      scratch_.push_back(last_.memory);
      rest.add(index, bind_run(copy, last_.memory, last_.begin * last_.memory.size(1)));
    } else {
      rest.add(index, source.bind(copy));
    }
    source.finish(copy);
  }
  gpu_.launch();
  return rest;
}

layouts::GpuQuantiser::Output QuantisingSource::output_of(const Source& source,
                                                          const plan::Copy& copy,
                                                          const Bucket* bucket) {
  const DType dtype = copy.quantised->coding().dtype();
  if (bucket == nullptr) {
    scratch_.push_back(allocate_tensor({"", dtype, {copy.count}}, source.device(copy.entry)));
  }
  std::byte* const start = bucket != nullptr ? bucket->data + copy.offset
                                             : static_cast<std::byte*>(scratch_.back().data_ptr());
  return layouts::GpuQuantiser::Output::packed(copy.quantised->crop, dtype, start, copy.first,
                                               copy.count,
                                               bucket != nullptr ? key_of(bucket->op, copy) : 0);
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

  const bool overlaps = have_same_floats(copy, last_.copy) &&
                        copy.quantised->crop == last_.copy.quantised->crop &&
                        last_.begin <= rows.begin && rows.begin < last_.end;
  if (overlaps && rows.end <= last_.end) {
    return last_;
  }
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
  std::int64_t done = first - rows.begin;
  for (const Box& box : layouts::boxes_of_rows(quantised.crop.box, first, rows.end)) {
    const std::int64_t count = box.extent.elements() / columns_of(box.extent);
    layouts::quantise_crop(quantised.recipe, floats, largest, {quantised.crop.output, box},
                           rows.memory.narrow(0, done, count).view(box.extent));
    done += count;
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
  at::Tensor largest = layouts::find_largest(copy.quantised->recipe, partners, gpu_);
  if (largest.defined()) {
    largest_.emplace(copy.entry, Largest{copy, largest});
  }
  return largest;
}

}  // namespace weightcast::sender
