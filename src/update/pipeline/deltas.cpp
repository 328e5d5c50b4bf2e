#include "update/pipeline/deltas.hpp"

#include <cstring>
#include <map>
#include <set>
#include <utility>

#include "base/failure.hpp"
#include "kernels/digest.hpp"

namespace weightcast::update {
namespace {

protocol::Way way_of(const plan::Visit& visit) {
  return (protocol::Way{visit.route} << 32U) | static_cast<std::uint32_t>(visit.source);
}

bool is_compared(const plan::Visit& visit) { return visit.patchable && !visit.packs.empty(); }

/// A longer patch would save too little to pay for applying it.
std::size_t longest_patch(std::int64_t bucket_bytes) { return bucket_bytes / 2; }

std::uint64_t checksum_of(const plan::Visit& visit, std::span<const BoundCopy> copies,
                          std::byte* bucket) {
  std::uint64_t sum = 0;
  for (std::size_t i = 0; i < copies.size(); ++i) {
    sum += key_of(visit, visit.packs[i]) * kernels::digest(as_packed(copies[i].copy, bucket));
  }
  return sum;
}

}  // namespace

protocol::DeltaOffer Deltas::offer(const plan::Itinerary& itinerary, const plan::Subset& subset,
                                   const Source* source, bool holds_base, Workbench& workbench,
                                   const std::function<void()>& progress) {
  protocol::DeltaOffer offer{.base = std::exchange(base_, std::nullopt)};
  if (!subset_ || *subset_ != subset) {
    subset_.reset();
    reserve(itinerary);
    subset_.emplace(subset);
    holds_base = false;
  }
  if (!holds_base) {
    offer.base.reset();
  }

  std::set<protocol::Way> ways;
  Bytes room(offer.base && source != nullptr ? longest_patch(itinerary.slot_bytes) : 0);
  for (std::size_t index = 0; const plan::Visit& visit : itinerary.visits) {
    Packed& packed = packed_[index++];
    if (visit.patchable) {
      ways.insert(way_of(visit));
    }
    if (!is_compared(visit)) {
      continue;
    }
    const std::vector<BoundCopy> copies = source->bind(visit.packs);
    std::byte* bucket = workbench.pack(copies, visit.bytes);
    packed.checksum = checksum_of(visit, copies, bucket);
    std::optional<std::size_t> length;
    if (offer.base) {
      length = make_patch(copies, bucket, packed.whole.data(),
                          std::span(room).first(longest_patch(visit.bytes)));
    } else {
      std::memcpy(packed.whole.data(), bucket, packed.whole.size());
    }
    packed.patch.assign(room.data(), room.data() + length.value_or(0));
    offer.packed[way_of(visit)].push_back(static_cast<std::uint32_t>(length.value_or(visit.bytes)));
    progress();
  }
  offer.awaited.assign(ways.begin(), ways.end());
  return offer;
}

void Deltas::commit(protocol::Attempt attempt) {
  base_ = attempt;
  for (Packed& packed : packed_) {
    packed.patch = Bytes();
  }
}

void Deltas::reserve(const plan::Itinerary& itinerary) {
  std::size_t bytes = 0;
  for (const plan::Visit& visit : itinerary.visits) {
    bytes += is_compared(visit) ? visit.bytes : 0;
  }
  copy_.reset();                                               // first, to make room
  copy_ = std::make_unique_for_overwrite<std::byte[]>(bytes);  // NOLINT(modernize-avoid-c-arrays)
  packed_.clear();
  std::byte* next = copy_.get();
  for (const plan::Visit& visit : itinerary.visits) {
    const std::span whole(next, is_compared(visit) ? visit.bytes : 0);
    packed_.push_back({.whole = whole, .patch = {}});
    next += whole.size();
  }
}

std::vector<std::int64_t> lengths_on_wire(const plan::Itinerary& itinerary,
                                          const protocol::Lengths& lengths) {
  std::vector<std::int64_t> on_wire;
  std::map<protocol::Way, std::size_t> seen;
  for (const plan::Visit& visit : itinerary.visits) {
    std::int64_t& length = on_wire.emplace_back(visit.bytes);
    const auto way = visit.patchable ? lengths.find(way_of(visit)) : lengths.end();
    if (way == lengths.end()) {
      continue;
    }
    const std::size_t index = seen[way->first]++;
    if (index >= way->second.size() || way->second[index] > visit.bytes) {
      throw Failure("the lengths of the deltas do not fit the plan");
    }
    length = way->second[index];
  }
  return on_wire;
}

}  // namespace weightcast::update
