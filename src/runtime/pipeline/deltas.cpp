#include "runtime/pipeline/deltas.hpp"

#include <map>
#include <set>
#include <utility>

#include "base/failure.hpp"
#include "base/text.hpp"
#include "device/host_memory.hpp"
#include "kernels/patch.hpp"
#include "sender/quantising_source.hpp"

namespace weightcast::runtime {
namespace {

commit::RouteKey route_key_of(const plan::BucketOp& op) {
  return commit::route_key(op.route, op.source);
}

/// A longer patch would save too little to pay for applying it.
std::size_t longest_patch(std::int64_t bucket_bytes) { return bucket_bytes / 2; }

std::size_t padded(std::size_t bytes) {
  return (bytes + kRunAlignment - 1) / kRunAlignment * kRunAlignment;
}

/// A GPU writes a patch's length before the patch.
std::size_t room_bytes_of(const plan::BucketOp& op) {
  return padded(sizeof(std::uint32_t) + longest_patch(op.bytes));
}

/// Pinning touches every page at once, and Linux kills the process instead of failing the call, so
/// the available memory is checked first.
void check_room_to_pin(std::size_t bytes) {
  const auto needed = static_cast<std::int64_t>(bytes);
  try {
    device::check_host_room(needed, device::find_host_room());
  } catch (const AllocationFailure& failure) {
    throw AllocationFailure(
        text("deltas need ", device::in_mebibytes(needed), " of pinned memory, but ",
             failure.what(), "; set `delta_base_on_gpu` if the GPU has room, or turn `delta` off"));
  }
}

/// The op's runs, as they lie in its packed bucket.
std::vector<kernels::Copy> runs_in(std::byte* bucket, const plan::BucketOp& op,
                                   const sender::Source& source) {
  std::vector<kernels::Copy> runs;
  for (const plan::Copy& copy : op.packs) {
    const DType plain = copy.unrounded ? DType::float32 : source.part(copy.entry).tensor.dtype;
    const DType dtype = copy.quantised ? copy.quantised->coding().dtype() : plain;
    runs.push_back(kernels::make_copy(bucket + copy.offset, {1}, dtype, dtype,
                                      {{copy.count}, 0, copy.count, copy.offset}));
  }
  return runs;
}

}  // namespace

commit::DeltaOffer Deltas::offer(const plan::RankSchedule& schedule, const plan::Subset& subset,
                                 const Tools* tools, bool holds_base) {
  commit::DeltaOffer offer{.base = std::exchange(base_, std::nullopt)};
  if (!subset_ || *subset_ != subset) {
    subset_.reset();
    if (tools != nullptr) {
      reserve(schedule, *tools);
    }
    subset_.emplace(subset);
    offer.no_base = DenseCause::new_plan;
  } else if (!offer.base) {
    offer.no_base = DenseCause::after_failure;
  } else if (!holds_base) {
    offer.no_base = DenseCause::weights_lost;
  }
  if (offer.no_base) {
    offer.base.reset();
  }

  if (tools != nullptr && copy_) {
    tools->gpu != nullptr ? compare_on_gpu(schedule, *tools, offer.base.has_value())
                          : compare_on_host(schedule, *tools, offer.base.has_value());
  }
  std::set<commit::RouteKey> keys;
  for (std::size_t index = 0; index < schedule.ops.size(); ++index) {
    const plan::BucketOp& op = schedule.ops[index];
    if (op.patchable) {
      keys.insert(route_key_of(op));
    }
    if (is_compared(op)) {
      const Packed& packed = packed_[index];
      offer.packed[route_key_of(op)].push_back(
          static_cast<std::uint32_t>(packed.patch.value_or(packed.whole).size()));
    }
  }
  offer.awaited.assign(keys.begin(), keys.end());
  return offer;
}

void Deltas::reserve(const plan::RankSchedule& schedule, const Tools& tools) {
  std::size_t copy_bytes = 0;
  std::size_t patch_bytes = 0;
  for (const plan::BucketOp& op : schedule.ops) {
    copy_bytes += is_compared(op) ? padded(op.bytes) : 0;
    patch_bytes += is_compared(op) ? room_bytes_of(op) : 0;
  }
  copy_.reset();  // first, to make room
  patches_.reset();
  packed_.clear();
  if (copy_bytes == 0) {
    return;
  }
  if (tools.gpu != nullptr) {
    check_room_to_pin(patch_bytes + (tools.base_memory == device::Memory::host ? copy_bytes : 0));
  }
  copy_ = tools.device.make_slot(copy_bytes, tools.base_memory);
  tools.progress();
  patches_ = tools.device.make_slot(patch_bytes, device::Memory::host);
  std::byte* next = copy_->data();
  for (const plan::BucketOp& op : schedule.ops) {
    packed_.push_back({.whole = std::span(next, is_compared(op) ? op.bytes : 0)});
    next += padded(packed_.back().whole.size());
  }
}

void Deltas::for_each_bucket(const plan::RankSchedule& schedule, const Tools& tools,
                             const auto& visit) {
  tools.source.expect(schedule, /*patchable=*/true);
  for (std::size_t index = 0; index < schedule.ops.size(); ++index) {
    if (const plan::BucketOp& op = schedule.ops[index]; is_compared(op)) {
      packed_[index] = {.whole = packed_[index].whole};
      visit(op, packed_[index]);
      tools.progress();
    }
  }
}

void Deltas::compare_on_host(const plan::RankSchedule& schedule, const Tools& tools,
                             bool has_base) {
  sender::QuantisingSource quantiser(tools.rank);
  kernels::PatchMaker maker;
  std::byte* next = patches_->data();  // patches adjoin, so that the pages after them stay unused
  for_each_bucket(schedule, tools, [&](const plan::BucketOp& op, Packed& packed) {
    const std::vector<BoundCopy> bound = quantiser.bind(tools.source, op.packs);
    const std::vector<kernels::Copy> copies = table_of(bound).host;
    std::vector<std::uint64_t> digests(copies.size());
    if (!has_base) {
      kernels::pack(copies, packed.whole.data(), digests, kernels::Stores::streamed);
    } else if (const std::optional<std::size_t> length = maker.make(
                   copies, packed.whole.data(), {next, longest_patch(op.bytes)}, digests)) {
      packed.patch = std::span(next, *length);
      next += *length;
    }
    for (std::size_t i = 0; i < copies.size(); ++i) {
      const std::uint64_t share = key_of(op, op.packs[i]) * digests[i];
      packed.checksum += share;
      packed.quantised += op.packs[i].quantised ? share : 0;
    }
  });
}

/// No length is known until the last bucket has been compared, so each has room for the longest.
void Deltas::compare_on_gpu(const plan::RankSchedule& schedule, const Tools& tools, bool has_base) {
  std::vector<std::pair<Packed*, GpuPatches::Room>> rooms;
  std::byte* next = patches_->data();
  sender::QuantisingSource quantiser(tools.rank);
  tools.sums.begin();
  for_each_bucket(schedule, tools, [&](const plan::BucketOp& op, Packed& packed) {
    const GpuPatches::Room room{{next + sizeof(std::uint32_t), longest_patch(op.bytes)},
                                reinterpret_cast<std::uint32_t*>(next)};
    next += room_bytes_of(op);
    rooms.emplace_back(&packed, room);
    device::Slot& bucket = tools.gpu->next_bucket(tools.await);
    quantiser.pack(tools.source, op, bucket, tools.sums, packed.checksum, packed.quantised);
    tools.gpu->compare(bucket, runs_in(bucket.data(), op, tools.source), packed.whole,
                       has_base ? &room : nullptr);
  });
  tools.sums.settle(tools.await);
  tools.await(*tools.device.record());
  quantiser.confirm_finite();
  for (const auto& [packed, room] : rooms) {
    if (has_base && *room.length <= room.bytes.size()) {
      packed->patch = room.bytes.first(*room.length);
    }
  }
}

std::vector<std::int64_t> transferred_lengths(const plan::RankSchedule& schedule,
                                              const commit::Lengths& lengths) {
  std::vector<std::int64_t> transferred;
  std::map<commit::RouteKey, std::size_t> seen;
  for (const plan::BucketOp& op : schedule.ops) {
    std::int64_t& length = transferred.emplace_back(op.bytes);
    const auto key = op.patchable ? lengths.find(route_key_of(op)) : lengths.end();
    if (key == lengths.end()) {
      continue;
    }
    const std::size_t index = seen[key->first]++;
    if (index >= key->second.size() || key->second[index] > op.bytes) {
      throw Failure("the lengths of the deltas do not fit the plan");
    }
    length = key->second[index];
  }
  return transferred;
}

}  // namespace weightcast::runtime
