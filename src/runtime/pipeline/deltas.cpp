#include "runtime/pipeline/deltas.hpp"

#include <cstring>
#include <map>
#include <set>
#include <utility>

#include "base/failure.hpp"
#include "kernels/digest.hpp"

namespace weightcast::runtime {
namespace {

commit::RouteKey route_key_of(const plan::BucketOp& op) {
  return commit::route_key(op.route, op.source);
}

bool is_compared(const plan::BucketOp& op) { return op.patchable && !op.packs.empty(); }

/// A longer patch would save too little to pay for applying it.
std::size_t longest_patch(std::int64_t bucket_bytes) { return bucket_bytes / 2; }

std::uint64_t checksum_of(const plan::BucketOp& op, std::span<const BoundCopy> copies,
                          std::byte* bucket) {
  std::uint64_t sum = 0;
  for (std::size_t i = 0; i < copies.size(); ++i) {
    sum += key_of(op, op.packs[i]) * kernels::digest(as_packed(copies[i].copy, bucket));
  }
  return sum;
}

}  // namespace

commit::DeltaOffer Deltas::offer(const plan::RankSchedule& schedule, const plan::Subset& subset,
                                 const sender::Source* source, bool holds_base,
                                 HostScratch& scratch, const std::function<void()>& progress) {
  commit::DeltaOffer offer{.base = std::exchange(base_, std::nullopt)};
  if (!subset_ || *subset_ != subset) {
    subset_.reset();
    reserve(schedule);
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

  if (source != nullptr) {
    source->expect(schedule, /*patchable=*/true);
  }
  std::set<commit::RouteKey> keys;
  Bytes room(offer.base && source != nullptr ? longest_patch(schedule.slot_bytes) : 0);
  for (std::size_t index = 0; const plan::BucketOp& op : schedule.ops) {
    Packed& packed = packed_[index++];
    if (op.patchable) {
      keys.insert(route_key_of(op));
    }
    if (!is_compared(op)) {
      continue;
    }
    const std::vector<BoundCopy> copies = source->bind(op.packs);
    std::byte* bucket = scratch.pack(copies, op.bytes);
    packed.checksum = checksum_of(op, copies, bucket);
    std::optional<std::size_t> length;
    if (offer.base) {
      length = make_patch(copies, bucket, packed.whole.data(),
                          std::span(room).first(longest_patch(op.bytes)));
    } else {
      std::memcpy(packed.whole.data(), bucket, packed.whole.size());
    }
    packed.patch.assign(room.data(), room.data() + length.value_or(0));
    offer.packed[route_key_of(op)].push_back(static_cast<std::uint32_t>(length.value_or(op.bytes)));
    progress();
  }
  offer.awaited.assign(keys.begin(), keys.end());
  return offer;
}

void Deltas::commit(commit::Attempt attempt) {
  base_ = attempt;
  for (Packed& packed : packed_) {
    packed.patch = Bytes();
  }
}

void Deltas::reserve(const plan::RankSchedule& schedule) {
  std::size_t bytes = 0;
  for (const plan::BucketOp& op : schedule.ops) {
    bytes += is_compared(op) ? op.bytes : 0;
  }
  copy_.reset();                                               // first, to make room
  copy_ = std::make_unique_for_overwrite<std::byte[]>(bytes);  // NOLINT(modernize-avoid-c-arrays)
  packed_.clear();
  std::byte* next = copy_.get();
  for (const plan::BucketOp& op : schedule.ops) {
    const std::span whole(next, is_compared(op) ? op.bytes : 0);
    packed_.push_back({.whole = whole, .patch = {}});
    next += whole.size();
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
