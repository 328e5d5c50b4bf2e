// Lends ring slots to local peers, the ranks on the same GPU or host, which unpack them in place.
//
// Each rank has a control block in shared memory, with two counters for each peer: the buckets that
// it has lent, and those that the peer has returned. Both take buckets in the plan's order, so
// counts are enough. A reader never writes to a ring, and counts carry their attempt number, so a
// stalled reader that resumes after a failure can do no harm.
#pragma once

#include <cstdint>
#include <deque>
#include <map>
#include <memory>
#include <vector>

#include "commit/messages.hpp"
#include "plan/rank_schedule.hpp"
#include "runtime/pipeline/wire.hpp"

namespace weightcast::runtime {

/// The control blocks of this rank and its local peers, which last for an epoch.
class LocalPeers {
 public:
  LocalPeers(const plan::Sharing& sharing, int rank);

  [[nodiscard]] bool any() const { return ranks_.size() > 1; }
  /// All ranks exchange these addresses and then call `connect`, which is idempotent.
  [[nodiscard]] const Bytes& address() const { return own_control_block_.handle; }
  void connect(const std::map<int, Bytes>& addresses);

  /// Tells the local peers where this rank's ring is.
  void publish(const Ring& ring);
  /// Call this once no reader has a ring mapped, which is when all have voted or have begun another
  /// update.
  void forget_rings() { lent_rings_.clear(); }

 private:
  friend class SlotLeases;
  struct RingInfo;
  struct PeerCounters;

  [[nodiscard]] RingInfo& ring_info_of(int lender) const;
  [[nodiscard]] PeerCounters& counters_of(int lender, int reader) const;

  int rank_;
  std::vector<int> ranks_;  // the local peers, including this rank
  device::Export own_control_block_;
  std::map<int, std::shared_ptr<std::byte>> control_blocks_;
  std::vector<std::shared_ptr<std::byte>> lent_rings_;  // which must outlive their mappings
};

/// One rank's lending and borrowing in one transfer. No call blocks. Borrowed rings are unmapped on
/// destruction, so a lender can free its ring between updates.
class SlotLeases {
 public:
  /// `ring` is this rank's own, which it has published. It lives at least until `forget_rings`.
  SlotLeases(LocalPeers& local_peers, const Ring& ring, commit::Attempt attempt);

  /// Maps the ring that a lender has published, unless it is mapped already, for `borrow`.
  void map_ring(int lender, device::Device& device, const device::Slot::Needs& needs);

  /// Lends the op's slot to its readers. The bucket must already be in the slot.
  void lend(const plan::BucketOp& op);
  /// Whether every reader is done with the last bucket that this slot held.
  [[nodiscard]] bool is_back(plan::Index slot) const;

  /// The slot with that rank's next bucket, or null if it has not been lent yet.
  [[nodiscard]] device::Slot* borrow(int lender);
  /// Hands idle borrowed slots back to their lenders, and returns whether there were any.
  bool give_back();
  [[nodiscard]] bool has_borrowed() const { return !borrowed_.empty(); }

 private:
  struct Lender {
    std::vector<std::unique_ptr<device::Slot>> slots;
    std::uint32_t borrowed = 0;
    std::uint32_t returned = 0;
  };

  [[nodiscard]] std::uint64_t stamp(std::uint32_t count) const;
  [[nodiscard]] std::uint32_t count_in(std::uint64_t stamped) const;

  LocalPeers& local_peers_;
  commit::Attempt attempt_;

  std::map<int, std::uint32_t> lent_;                  // to each reader
  std::vector<std::map<int, std::uint32_t>> awaited_;  // for each slot, from each of its readers
  std::map<int, Lender> lenders_;
  std::deque<std::pair<int, device::Slot*>> borrowed_;
};

}  // namespace weightcast::runtime
