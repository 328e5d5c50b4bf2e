#include "runtime/pipeline/pipeline.hpp"

#include <algorithm>

#include "runtime/background.hpp"
#include "runtime/pipeline/fences.hpp"

namespace weightcast::runtime {
namespace {

/// Three cursors advance through the schedule. An op is admitted when its slot is free, then its
/// rounds are posted, and it is delivered when the first of them has completed. A borrowed bucket
/// needs no slot, and is delivered once it has been lent.
///
/// With fences, the GPU does the waiting instead. A round is posted while its buckets are still
/// being packed, and the next pack or unpack is enqueued as soon as the round is on the transport's
/// stream.
class Pipeline {
 public:
  Pipeline(const plan::RankSchedule& schedule, std::span<const std::int64_t> lengths, Ring& ring,
           SlotLeases& leases, ProgressThread& progress, const BucketWork& work)
      : ops_(schedule.ops),
        rounds_(schedule.rounds),
        lengths_(lengths),
        ring_(ring),
        leases_(leases),
        progress_(progress),
        work_(work),
        in_tensors_(ring.slots.size()),
        fences_(ring, progress) {}

  commit::RankStats run() {
    Backoff backoff;
    while (delivered_ < ops_.size() || posted_ < rounds_.size() || leases_.has_borrowed() ||
           !progress_.wire_is_idle()) {
      progress_.check();
      count_completed();
      // Other ranks wait for the first three steps, so they come before this rank's own unpacking.
      awaits_local_peer_ = awaits_kernel_ = false;
      if (leases_.give_back() || post_round() || admit_op() || deliver_op()) {
        backoff.reset();
      } else {
        progress_.pause(backoff, carried_, awaited());
      }
    }
    progress_.note_progress();
    return stats_;
  }

 private:
  device::Slot& slot_of(const plan::BucketOp& op) {
    return in_tensors_[op.slot] ? *in_tensors_[op.slot] : *ring_.slots[op.slot];
  }

  /// Whether a posted round is still behind the fence of one of its slots.
  bool is_held_back(std::size_t round) {
    return std::ranges::any_of(rounds_[round].hops, [&](const plan::Hop& hop) {
      return hop.op >= delivered_ && !is_idle(ops_[hop.op]);
    });
  }

  /// A round that is held back does not count. So when the current stream waits for a round, it
  /// waits only for peers, and a stuck kernel of this rank's is not taken for a stuck link.
  bool is_launched(std::size_t round) {
    return rounds_[round].hops.empty() || (fences_.is_launched(round) && !is_held_back(round));
  }

  Awaited awaited() {
    if (fences_.are_used() && completed_ < posted_ && is_held_back(completed_)) {
      return Awaited::own_gpu;
    }
    if (awaits_local_peer_) {
      return Awaited::local_peer;
    }
    if (awaits_kernel_ && completed_ == posted_) {
      return Awaited::own_gpu;
    }
    const bool must_poll = awaits_kernel_ || fences_.are_used() || leases_.has_borrowed();
    return must_poll || completed_ == posted_ ? Awaited::wire : Awaited::completion;
  }

  bool is_idle(const plan::BucketOp& op) {
    const bool idle = slot_of(op).idle();
    awaits_kernel_ |= !idle;
    return idle;
  }

  /// Rounds without hops bypass the progress thread, whose polling would take a core from copying.
  void count_completed() {
    const std::size_t carried = progress_.completed_rounds();
    while (completed_ < posted_ && (rounds_[completed_].hops.empty() || carried_ < carried)) {
      carried_ += rounds_[completed_++].hops.empty() ? 0 : 1;
    }
    launched_ = std::max(launched_, completed_);
    while (fences_.are_used() && launched_ < posted_ && is_launched(launched_)) {
      ++launched_;
    }
  }

  /// Orders the current stream after a round that has been launched.
  void follow(std::size_t round) {
    if (round >= completed_ && !rounds_[round].hops.empty()) {
      fences_.wait_for(round);
    }
  }

  /// Begins the next op's wave if it can, and returns whether that wave has begun.
  bool enter_wave() {
    const plan::BucketOp& op = ops_[admitted_];
    if (!work_.begin_wave || op.wave == wave_) {
      return true;
    }
    if (delivered_ < admitted_ || leases_.has_borrowed() || posted_ < op.first_round ||
        !progress_.wire_is_idle()) {
      return false;
    }
    wave_ = op.wave;
    work_.begin_wave(wave_);
    return true;
  }

  bool slot_is_free(const plan::BucketOp& op) {
    if (op.follows && (*op.follows >= delivered_ || ops_[*op.follows].last_round >= launched_)) {
      return false;
    }
    if (!leases_.is_back(op.slot)) {
      awaits_local_peer_ = true;
      return false;
    }
    // A kernel needs an idle slot, but a receive can wait behind the slot's fence.
    return (fences_.are_used() && op.follows && op.packs.empty()) || is_idle(op);
  }

  bool admit_op() {
    if (admitted_ == ops_.size() || !enter_wave()) {
      return false;
    }
    const plan::BucketOp& op = ops_[admitted_];
    if (!op.lender && !slot_is_free(op)) {
      return false;
    }
    if (!op.lender && work_.slot_in_tensor) {
      in_tensors_[op.slot] = work_.slot_in_tensor(op);
    }
    if (!op.packs.empty()) {
      progress_.note_progress();
      if (op.follows) {
        follow(ops_[*op.follows].last_round);
      }
      work_.pack(op, slot_of(op));
      fences_.mark_slot(op.slot);
    }
    ++admitted_;
    return true;
  }

  bool post_round() {
    if (posted_ == rounds_.size() || admitted_ < rounds_[posted_].ops_begun) {
      return false;
    }
    if (fences_.are_used() && posted_ - completed_ == fences_.rounds_at_once()) {
      return false;
    }
    for (; !fences_.are_used() && packed_ < rounds_[posted_].ops_begun; ++packed_) {
      if (!ops_[packed_].lender && !is_idle(ops_[packed_])) {
        return false;
      }
    }
    transport::Round round;
    for (const plan::Hop& hop : rounds_[posted_].hops) {
      const plan::BucketOp& op = ops_[hop.op];
      const auto length = static_cast<std::size_t>(lengths_[hop.op]);
      round.push_back(transfer_over({hop.kind, hop.peer}, {slot_of(op).data(), length}));
      // Only `update_async` lets the trainer change its tensors before every rank has voted.
      round.back().stays_unchanged =
          in_tensors_[op.slot] && !op.packs.empty() && !is_background_thread();
      if (op.first_round == posted_) {
        round.back().after = fences_.of_slot(op.slot);
      }
    }
    if (!round.empty()) {
      fences_.mark_round(posted_, round);
      progress_.post(std::move(round));
    }
    ++posted_;
    return true;
  }

  bool can_deliver(const plan::BucketOp& op) {
    // No fence reaches another process, so a bucket is lent only once it is in its slot.
    if (op.first_round >= (op.readers.empty() ? launched_ : completed_)) {
      return false;
    }
    return op.lender || !fences_.are_used() || is_idle(op);
  }

  bool deliver_op() {
    if (delivered_ == ops_.size() || !can_deliver(ops_[delivered_])) {
      return false;
    }
    const plan::BucketOp& op = ops_[delivered_];
    device::Slot* slot = op.lender ? leases_.borrow(*op.lender) : &slot_of(op);
    if (slot == nullptr) {
      awaits_local_peer_ = true;
      return false;
    }
    if (!op.lender) {
      leases_.lend(op);
    }
    if (!op.unpacks.empty()) {
      progress_.note_progress();
      if (op.lender) {
        work_.unpack(op, *slot);
      } else {
        follow(op.first_round);
        work_.unpack(op, *slot);
        fences_.mark_slot(op.slot);
      }
      work_.post_process(op);
    }
    const std::int64_t payload = std::min(op.payload, lengths_[delivered_]);
    stats_.bytes_received += op.arrives ? payload : 0;
    stats_.bytes_sent += op.leaves ? payload : 0;
    ++delivered_;
    return true;
  }

  const std::vector<plan::BucketOp>& ops_;
  const std::vector<plan::RankSchedule::Round>& rounds_;
  std::span<const std::int64_t> lengths_;
  Ring& ring_;
  SlotLeases& leases_;
  ProgressThread& progress_;
  const BucketWork& work_;
  std::vector<std::unique_ptr<device::Slot>>
      in_tensors_;  // each replaces a slot of the ring, if set
  Fences fences_;

  plan::Index wave_ = 0;
  std::size_t admitted_ = 0;  // these three count ops
  std::size_t packed_ = 0;
  std::size_t delivered_ = 0;
  std::size_t posted_ = 0;    // these three count rounds
  std::size_t launched_ = 0;  // without fences, a round counts only once it has completed
  std::size_t completed_ = 0;
  std::size_t carried_ = 0;  // the completed rounds that used the transport
  bool awaits_local_peer_ = false;
  bool awaits_kernel_ = false;
  commit::RankStats stats_;
};

}  // namespace

commit::RankStats run_pipeline(const plan::RankSchedule& schedule,
                               std::span<const std::int64_t> lengths, Ring& ring,
                               SlotLeases& leases, ProgressThread& progress,
                               const BucketWork& work) {
  return Pipeline(schedule, lengths, ring, leases, progress, work).run();
}

}  // namespace weightcast::runtime
