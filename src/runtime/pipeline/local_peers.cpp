#include "runtime/pipeline/local_peers.hpp"

#include <algorithm>
#include <array>
#include <atomic>

#include "base/failure.hpp"
#include "base/limits.hpp"
#include "base/text.hpp"

namespace weightcast::runtime {
namespace {

constexpr std::size_t kCacheLine = 64;

static_assert(std::atomic<std::uint64_t>::is_always_lock_free, "a lock would not cross processes");

}  // namespace

/// Where the lender's ring is. It is written in a phase before the one in which readers map it.
struct alignas(kCacheLine) LocalPeers::RingInfo {
  std::size_t slots;
  std::int64_t slot_bytes;
  std::size_t handle_size;
  std::array<std::byte, 128> handle;
};

struct LocalPeers::PeerCounters {
  alignas(kCacheLine) std::atomic<std::uint64_t> lent;
  std::array<std::uint32_t, kMaxRingSlots> slots;  ///< the latest slots lent, indexed by count
  alignas(kCacheLine) std::atomic<std::uint64_t> returned;
};

LocalPeers::LocalPeers(const plan::Sharing& sharing, int rank) : rank_(rank) {
  for (int other = 0; other < std::ssize(sharing.firsts); ++other) {
    if (sharing.first(other) == sharing.first(rank)) {
      ranks_.push_back(other);
    }
  }
  if (any()) {
    own_control_block_ =
        device::make_segment(sizeof(RingInfo) + (ranks_.size() * sizeof(PeerCounters)));
  }
}

void LocalPeers::connect(const std::map<int, Bytes>& addresses) {
  for (const int other : ranks_) {
    if (!any() || control_blocks_.contains(other)) {
      continue;
    }
    try {
      control_blocks_.emplace(other, other == rank_ ? own_control_block_.data
                                                    : device::map_segment(addresses.at(other)));
    } catch (const Failure& failure) {
      throw Failure(text("cannot map the shared memory of rank ", other, ": ", failure.what(),
                         "; if it is alive, turn share_rings off on every rank"));
    }
  }
}

void LocalPeers::publish(const Ring& ring) {
  if (!ring.exported.data) {
    return;
  }
  const Bytes& handle = ring.exported.handle;
  RingInfo& info = *reinterpret_cast<RingInfo*>(own_control_block_.data.get());
  info.slots = ring.slots.size();
  info.slot_bytes = ring.slot_bytes;
  info.handle_size = std::min(handle.size(), info.handle.size());
  std::copy_n(handle.begin(), info.handle_size, info.handle.begin());
}

LocalPeers::RingInfo& LocalPeers::ring_info_of(int lender) const {
  return *reinterpret_cast<RingInfo*>(control_blocks_.at(lender).get());
}

LocalPeers::PeerCounters& LocalPeers::counters_of(int lender, int reader) const {
  auto* all = reinterpret_cast<PeerCounters*>(control_blocks_.at(lender).get() + sizeof(RingInfo));
  return all[std::ranges::lower_bound(ranks_, reader) - ranks_.begin()];
}

SlotLeases::SlotLeases(LocalPeers& local_peers, const Ring& ring, commit::Attempt attempt)
    : local_peers_(local_peers), attempt_(attempt), awaited_(ring.slots.size()) {
  const std::shared_ptr<std::byte>& data = ring.exported.data;
  if (data && std::ranges::count(local_peers_.lent_rings_, data) == 0) {
    local_peers_.lent_rings_.push_back(data);
  }
}

void SlotLeases::map_ring(int lender, device::Device& device, const device::Slot::Needs& needs) {
  const auto [known, is_new] = lenders_.try_emplace(lender);
  if (!is_new) {
    return;
  }
  const LocalPeers::RingInfo info = local_peers_.ring_info_of(lender);
  std::shared_ptr<std::byte> ring;
  try {
    const auto handle = std::span(info.handle).first(info.handle_size);
    ring = device.map({handle.begin(), handle.end()});
  } catch (const Failure& failure) {
    throw Failure(text("cannot map the ring of rank ", lender, ": ", failure.what()));
  }
  const auto bytes = static_cast<std::size_t>(info.slot_bytes);
  for (std::size_t index = 0; index < info.slots; ++index) {
    known->second.slots.push_back(device.slot_over({ring, ring.get() + (index * bytes)}, bytes));
    known->second.slots.back()->reserve(needs);
  }
}

void SlotLeases::lend(const plan::BucketOp& op) {
  awaited_[op.slot].clear();
  for (const int reader : op.readers) {
    LocalPeers::PeerCounters& counters = local_peers_.counters_of(local_peers_.rank_, reader);
    std::uint32_t& count = lent_[reader];
    counters.slots[count % kMaxRingSlots] = op.slot;
    counters.lent.store(stamp(++count), std::memory_order_release);
    awaited_[op.slot][reader] = count;
  }
}

bool SlotLeases::is_back(plan::Index slot) const {
  return std::ranges::all_of(awaited_[slot], [&](const auto& lease) {
    const LocalPeers::PeerCounters& counters =
        local_peers_.counters_of(local_peers_.rank_, lease.first);
    return count_in(counters.returned.load(std::memory_order_acquire)) >= lease.second;
  });
}

device::Slot* SlotLeases::borrow(int lender) {
  const LocalPeers::PeerCounters& counters = local_peers_.counters_of(lender, local_peers_.rank_);
  Lender& known = lenders_.at(lender);
  std::uint32_t& count = known.borrowed;
  if (count_in(counters.lent.load(std::memory_order_acquire)) <= count) {
    return nullptr;
  }
  device::Slot& slot = *known.slots.at(counters.slots[count++ % kMaxRingSlots]);
  return borrowed_.emplace_back(lender, &slot).second;
}

bool SlotLeases::give_back() {
  const std::size_t before = borrowed_.size();
  for (; !borrowed_.empty() && borrowed_.front().second->idle(); borrowed_.pop_front()) {
    const int lender = borrowed_.front().first;
    local_peers_.counters_of(lender, local_peers_.rank_)
        .returned.store(stamp(++lenders_[lender].returned), std::memory_order_release);
  }
  return borrowed_.size() < before;
}

std::uint64_t SlotLeases::stamp(std::uint32_t count) const { return (attempt_ << 32U) | count; }

std::uint32_t SlotLeases::count_in(std::uint64_t stamped) const {
  const auto count = static_cast<std::uint32_t>(stamped);
  return stamp(count) == stamped ? count : 0;
}

}  // namespace weightcast::runtime
