#include "update/pipeline.hpp"

#include <algorithm>

namespace weightcast::update {
namespace {

/// Three cursors chase one another through the itinerary. A visit is admitted when its slot is
/// free, its rounds are posted, and it is delivered when the first of them has completed.
class Pipeline {
 public:
  Pipeline(const plan::Itinerary& itinerary, Ring& ring, int rank, Courier& courier,
           const BucketWork& work)
      : visits_(itinerary.visits),
        rounds_(itinerary.rounds),
        ring_(ring),
        rank_(rank),
        courier_(courier),
        work_(work) {}

  protocol::Tally run() {
    Backoff backoff;
    while (delivered_ < visits_.size() || posted_ < rounds_.size() || !courier_.wire_is_idle()) {
      courier_.check();
      completed_ = courier_.completed_rounds();
      // Other ranks wait for the first two, so they come before this rank's own weights.
      if (post_round() || admit_visit() || deliver_visit()) {
        backoff.reset();
      } else {
        courier_.pause(backoff, completed_);
      }
    }
    courier_.note_progress();
    return tally_;
  }

 private:
  device::Slot& slot_of(const plan::Visit& visit) { return *ring_.slots[visit.slot]; }

  /// Says whether the next visit's wave has begun.
  bool enter_wave() {
    const plan::Visit& visit = visits_[admitted_];
    if (!work_.begin_wave || visit.wave == wave_) {
      return true;
    }
    if (delivered_ < admitted_ || posted_ < visit.first_round || !courier_.wire_is_idle()) {
      return false;
    }
    wave_ = visit.wave;
    work_.begin_wave(std::ranges::equal_range(visits_, wave_, {}, &plan::Visit::wave));
    return true;
  }

  bool admit_visit() {
    if (admitted_ == visits_.size() || !enter_wave()) {
      return false;
    }
    const plan::Visit& visit = visits_[admitted_];
    const bool previous_is_gone =
        !visit.follows ||
        (*visit.follows < delivered_ && visits_[*visit.follows].last_round < completed_);
    if (!previous_is_gone || !slot_of(visit).idle()) {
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
      if (!slot_of(visits_[packed_]).idle()) {
        return false;
      }
    }
    transport::Round round;
    for (const plan::Hop& hop : rounds_[posted_].hops) {
      const plan::Visit& visit = visits_[hop.visit];
      round.push_back({kind_of(hop), hop.peer,
                       std::span(slot_of(visit).data(), static_cast<std::size_t>(visit.bytes))});
      const bool outgoing = hop.kind == plan::Hop::Kind::send || hop.peer == rank_;
      (outgoing ? tally_.bytes_sent : tally_.bytes_received) += visit.payload;
    }
    courier_.post(std::move(round));
    ++posted_;
    return true;
  }

  bool deliver_visit() {
    if (delivered_ == visits_.size() || visits_[delivered_].first_round >= completed_) {
      return false;
    }
    const plan::Visit& visit = visits_[delivered_];
    if (!visit.unpacks.empty()) {
      courier_.note_progress();
      work_.deliver(visit, slot_of(visit));
    }
    ++delivered_;
    return true;
  }

  static transport::Transfer::Kind kind_of(const plan::Hop& hop) {
    using Kind = transport::Transfer::Kind;
    if (hop.kind == plan::Hop::Kind::broadcast) {
      return Kind::broadcast;
    }
    return hop.kind == plan::Hop::Kind::send ? Kind::send : Kind::receive;
  }

  const std::vector<plan::Visit>& visits_;
  const std::vector<plan::Itinerary::Round>& rounds_;
  Ring& ring_;
  int rank_;
  Courier& courier_;
  const BucketWork& work_;

  plan::Index wave_ = 0;
  std::size_t admitted_ = 0;  // visits
  std::size_t packed_ = 0;
  std::size_t delivered_ = 0;
  std::size_t posted_ = 0;  // rounds
  std::size_t completed_ = 0;
  protocol::Tally tally_;
};

}  // namespace

protocol::Tally run_pipeline(const plan::Itinerary& itinerary, Ring& ring, int rank,
                             Courier& courier, const BucketWork& work) {
  return Pipeline(itinerary, ring, rank, courier, work).run();
}

}  // namespace weightcast::update
