#include "update/pipeline/pipeline.hpp"

#include <algorithm>

namespace weightcast::update {
namespace {

/// Three cursors chase one another through the itinerary. A visit is admitted when its slot is
/// free, its rounds are posted, and it is delivered when the first of them has completed. A
/// borrowed one needs no slot, and is delivered once it has been lent.
class Pipeline {
 public:
  Pipeline(const plan::Itinerary& itinerary, std::span<const std::int64_t> lengths, Ring& ring,
           Loans& loans, Courier& courier, const BucketWork& work)
      : visits_(itinerary.visits),
        rounds_(itinerary.rounds),
        lengths_(lengths),
        ring_(ring),
        loans_(loans),
        courier_(courier),
        work_(work) {}

  protocol::Tally run() {
    Backoff backoff;
    while (delivered_ < visits_.size() || posted_ < rounds_.size() || loans_.has_borrowed() ||
           !courier_.wire_is_idle()) {
      courier_.check();
      count_completed();
      // Other ranks wait for the first three, so they come before this rank's own weights.
      awaits_neighbour_ = false;
      if (loans_.give_back() || post_round() || admit_visit() || deliver_visit()) {
        backoff.reset();
      } else {
        courier_.pause(backoff, carried_, awaits_neighbour_);
      }
    }
    courier_.note_progress();
    return tally_;
  }

 private:
  device::Slot& slot_of(const plan::Visit& visit) { return *ring_.slots[visit.slot]; }

  /// A round without hops never reaches the courier, whose polling would take a core from a copy.
  void count_completed() {
    const std::size_t carried = courier_.completed_rounds();
    while (completed_ < posted_ && (rounds_[completed_].hops.empty() || carried_ < carried)) {
      carried_ += rounds_[completed_++].hops.empty() ? 0 : 1;
    }
  }

  /// Says whether the next visit's wave has begun.
  bool enter_wave() {
    const plan::Visit& visit = visits_[admitted_];
    if (!work_.begin_wave || visit.wave == wave_) {
      return true;
    }
    if (delivered_ < admitted_ || loans_.has_borrowed() || posted_ < visit.first_round ||
        !courier_.wire_is_idle()) {
      return false;
    }
    wave_ = visit.wave;
    work_.begin_wave(wave_);
    return true;
  }

  bool slot_is_free(const plan::Visit& visit) {
    if (visit.follows &&
        (*visit.follows >= delivered_ || visits_[*visit.follows].last_round >= completed_)) {
      return false;
    }
    if (!loans_.is_back(visit.slot)) {
      awaits_neighbour_ = true;
      return false;
    }
    return slot_of(visit).idle();
  }

  bool admit_visit() {
    if (admitted_ == visits_.size() || !enter_wave()) {
      return false;
    }
    const plan::Visit& visit = visits_[admitted_];
    if (!visit.lender && !slot_is_free(visit)) {
      return false;
    }
    if (!visit.packs.empty()) {
      courier_.note_progress();
      work_.pack(visit, slot_of(visit));
    }
    ++admitted_;
    return true;
  }

  bool post_round() {
    if (posted_ == rounds_.size() || admitted_ < rounds_[posted_].visits_begun) {
      return false;
    }
    for (; packed_ < rounds_[posted_].visits_begun; ++packed_) {
      if (!visits_[packed_].lender && !slot_of(visits_[packed_]).idle()) {
        return false;
      }
    }
    transport::Round round;
    for (const plan::Hop& hop : rounds_[posted_].hops) {
      const plan::Visit& visit = visits_[hop.visit];
      const auto length = static_cast<std::size_t>(lengths_[hop.visit]);
      round.push_back(transfer_over({hop.kind, hop.peer}, {slot_of(visit).data(), length}));
    }
    if (!round.empty()) {
      courier_.post(std::move(round));
    }
    ++posted_;
    return true;
  }

  bool deliver_visit() {
    if (delivered_ == visits_.size() || visits_[delivered_].first_round >= completed_) {
      return false;
    }
    const plan::Visit& visit = visits_[delivered_];
    device::Slot* slot = visit.lender ? loans_.borrow(*visit.lender) : &slot_of(visit);
    if (slot == nullptr) {
      awaits_neighbour_ = true;
      return false;
    }
    if (!visit.lender) {
      loans_.lend(visit);
    }
    if (!visit.unpacks.empty()) {
      courier_.note_progress();
      work_.deliver(visit, *slot);
    }
    const std::int64_t payload = std::min(visit.payload, lengths_[delivered_]);
    tally_.bytes_received += visit.arrives ? payload : 0;
    tally_.bytes_sent += visit.leaves ? payload : 0;
    ++delivered_;
    return true;
  }

  const std::vector<plan::Visit>& visits_;
  const std::vector<plan::Itinerary::Round>& rounds_;
  std::span<const std::int64_t> lengths_;
  Ring& ring_;
  Loans& loans_;
  Courier& courier_;
  const BucketWork& work_;

  plan::Index wave_ = 0;
  std::size_t admitted_ = 0;  // visits
  std::size_t packed_ = 0;
  std::size_t delivered_ = 0;
  std::size_t posted_ = 0;  // rounds
  std::size_t completed_ = 0;
  std::size_t carried_ = 0;  // of those, by the wire
  bool awaits_neighbour_ = false;
  protocol::Tally tally_;
};

}  // namespace

protocol::Tally run_pipeline(const plan::Itinerary& itinerary,
                             std::span<const std::int64_t> lengths, Ring& ring, Loans& loans,
                             Courier& courier, const BucketWork& work) {
  return Pipeline(itinerary, lengths, ring, loans, courier, work).run();
}

}  // namespace weightcast::update
