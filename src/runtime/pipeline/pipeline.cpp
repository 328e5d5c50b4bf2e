#include "runtime/pipeline/pipeline.hpp"

#include <algorithm>

namespace weightcast::runtime {
namespace {

/// Three cursors advance through the schedule. An op is admitted when its slot is free, then its
/// rounds are posted, and it is delivered when the first of them has completed. A borrowed bucket
/// needs no slot, and is delivered once it has been lent.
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
        work_(work) {}

  commit::RankStats run() {
    Backoff backoff;
    while (delivered_ < ops_.size() || posted_ < rounds_.size() || leases_.has_borrowed() ||
           !progress_.wire_is_idle()) {
      progress_.check();
      count_completed();
      // Other ranks wait for the first three steps, so they come before this rank's own unpacking.
      awaits_local_peer_ = false;
      if (leases_.give_back() || post_round() || admit_op() || deliver_op()) {
        backoff.reset();
      } else {
        progress_.pause(backoff, carried_, awaits_local_peer_);
      }
    }
    progress_.note_progress();
    return stats_;
  }

 private:
  device::Slot& slot_of(const plan::BucketOp& op) { return *ring_.slots[op.slot]; }

  /// Rounds without hops bypass the progress thread, whose polling would take a core from copying.
  void count_completed() {
    const std::size_t carried = progress_.completed_rounds();
    while (completed_ < posted_ && (rounds_[completed_].hops.empty() || carried_ < carried)) {
      carried_ += rounds_[completed_++].hops.empty() ? 0 : 1;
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
    if (op.follows && (*op.follows >= delivered_ || ops_[*op.follows].last_round >= completed_)) {
      return false;
    }
    if (!leases_.is_back(op.slot)) {
      awaits_local_peer_ = true;
      return false;
    }
    return slot_of(op).idle();
  }

  bool admit_op() {
    if (admitted_ == ops_.size() || !enter_wave()) {
      return false;
    }
    const plan::BucketOp& op = ops_[admitted_];
    if (!op.lender && !slot_is_free(op)) {
      return false;
    }
    if (!op.packs.empty()) {
      progress_.note_progress();
      work_.pack(op, slot_of(op));
    }
    ++admitted_;
    return true;
  }

  bool post_round() {
    if (posted_ == rounds_.size() || admitted_ < rounds_[posted_].ops_begun) {
      return false;
    }
    for (; packed_ < rounds_[posted_].ops_begun; ++packed_) {
      if (!ops_[packed_].lender && !slot_of(ops_[packed_]).idle()) {
        return false;
      }
    }
    transport::Round round;
    for (const plan::Hop& hop : rounds_[posted_].hops) {
      const plan::BucketOp& op = ops_[hop.op];
      const auto length = static_cast<std::size_t>(lengths_[hop.op]);
      round.push_back(transfer_over({hop.kind, hop.peer}, {slot_of(op).data(), length}));
    }
    if (!round.empty()) {
      progress_.post(std::move(round));
    }
    ++posted_;
    return true;
  }

  bool deliver_op() {
    if (delivered_ == ops_.size() || ops_[delivered_].first_round >= completed_) {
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
      work_.deliver(op, *slot);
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

  plan::Index wave_ = 0;
  std::size_t admitted_ = 0;  // these three count ops
  std::size_t packed_ = 0;
  std::size_t delivered_ = 0;
  std::size_t posted_ = 0;  // these two count rounds
  std::size_t completed_ = 0;
  std::size_t carried_ = 0;  // the completed rounds that used the transport
  bool awaits_local_peer_ = false;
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
