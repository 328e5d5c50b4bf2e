// A simulated rank's transport. Connecting, a handshake and each parameter are a round, which every
// member must have posted.
#include <algorithm>
#include <utility>

#include "commit/simulation/rank.hpp"

namespace weightcast::commit::simulation {

bool Rank::set_up_connection(Work& work) {
  if (!std::exchange(work.has_begun, true) && work.order.phase() == Phase::connect) {
    abort_connection();
    communicator_ =
        &env_.communicators.at(decode<std::size_t>(std::get<Connect>(work.order.task).unique_id));
    linked_.reset();
  }
  if (work.is_posted && communicator_ != nullptr && round_is_complete()) {
    linked_ |= work.order.phase() == Phase::handshake ? writes_ : Writes();
    participant.set_starved(false);
    return true;
  }
  if (loses_connection(work)) {
    return true;
  }
  if (!work.is_posted && !env_.network.is_isolated(id())) {
    post(work);
  }
  participant.set_starved(true);
  return false;
}

bool Rank::transfer(Work& work) {
  if (!std::exchange(work.has_begun, true)) {
    begin_transfer();
  }
  if (work.is_posted && communicator_ != nullptr && round_is_complete()) {
    deliver(work);
  }
  while (work.parameter < kParameters && !writes_[work.parameter]) {
    ++work.parameter;
  }
  if (work.parameter == kParameters) {
    const int source = 0;
    Checksums& checksums = std::get<Transferred>(work.answer.reply).checksums;
    if (is_coordinator()) {
      checksums.packed.push_back({.source = source, .digest = work.sent});
    }
    if (engine) {
      checksums.arrived.push_back({.source = source, .digest = work.received});
    }
    return true;
  }

  if (loses_connection(work)) {
    return true;
  }
  if (!work.is_posted && !env_.network.is_isolated(id())) {
    post(work);
    work.sent += request_.version;
    if (engine) {
      (is_staged() ? engine->shadows : engine->weights)[work.parameter] = kGarbage;
    }
  }
  participant.set_starved(true);
  return false;
}

void Rank::begin_transfer() {
  if (engine && !is_staged()) {
    engine->close(writes_);
  }
  require(communicator_ != nullptr, "rank ", id(), " is to transfer without a connection");
  require((writes_ & ~linked_).none(), "rank ", id(), " is to transfer without a handshake");
}

bool Rank::loses_connection(Work& work) {
  if (!work.is_broken && communicator_ != nullptr && !(work.is_posted && neighbour_has_aborted())) {
    return false;
  }
  const Fault fault{.kind = Fault::Kind::transport,
                    .rank = id(),
                    .message = text("rank ", id(), " lost its connection"),
                    .is_echo = !work.is_broken};
  participant.note_transport_fault(fault);
  abort_connection();
  work.answer.fault = fault;
  return true;
}

void Rank::post(Work& work) {
  work.is_posted = true;
  ++communicator_->posted[id()];
  participant.note_progress();
  if (is_coordinator()) {
    communicator_->buckets.push_back(request_.version);
  }
}

/// After a layout has thrown, the rank only relays.
void Rank::deliver(Work& work) {
  const Version bucket =
      work.is_damaged ? kGarbage : communicator_->buckets.at(communicator_->posted[id()] - 1);
  work.received += bucket;
  if (engine && !work.answer.fault) {
    (is_staged() ? engine->shadows : engine->weights)[work.parameter] = bucket;
  }
  work.is_posted = false;
  ++work.parameter;
  participant.note_progress();
  participant.set_starved(false);
}

bool Rank::round_is_complete() const {
  const std::size_t round = communicator_->posted[id()];
  return !env_.network.is_isolated(id()) && std::ranges::all_of(view_.members, [&](const auto& it) {
    return communicator_->posted[it.first] >= round;
  });
}

bool Rank::neighbour_has_aborted() const {
  const auto self = view_.members.find(id());
  const auto is_missed = [&](int rank) {
    return communicator_->aborted.contains(rank) && !env_.network.is_isolated(rank);
  };
  return env_.connections_break && !env_.network.is_isolated(id()) &&
         ((self != view_.members.begin() && is_missed(std::prev(self)->first)) ||
          (std::next(self) != view_.members.end() && is_missed(std::next(self)->first)));
}

void Rank::abort_connection() {
  if (communicator_ != nullptr) {
    std::exchange(communicator_, nullptr)->aborted.insert(id());
  }
}

}  // namespace weightcast::commit::simulation
