// A pretend rank's transport. Connecting, a handshake and each parameter are a round, which every
// member must have posted.
#include <algorithm>
#include <utility>

#include "commit/simulation/rank.hpp"

namespace weightcast::commit::simulation {

bool Rank::set_up_wire(Task& task) {
  if (!std::exchange(task.has_begun, true) && task.order.phase == Phase::connect) {
    abort_wire();
    wire_ = &scene_.wires.at(decode<std::size_t>(task.order.unique_id));
    linked_.reset();
  }
  if (task.is_posted && wire_ != nullptr && round_is_complete()) {
    linked_ |= task.order.phase == Phase::handshake ? writes_ : Writes();
    participant.set_starved(false);
    return true;
  }
  if (loses_wire(task)) {
    return true;
  }
  if (!task.is_posted && !scene_.network.is_isolated(id())) {
    post(task);
  }
  participant.set_starved(true);
  return false;
}

bool Rank::transfer(Task& task) {
  if (!std::exchange(task.has_begun, true)) {
    begin_transfer();
  }
  if (task.is_posted && wire_ != nullptr && round_is_complete()) {
    deliver(task);
  }
  while (task.parameter < kParameters && !writes_[task.parameter]) {
    ++task.parameter;
  }
  if (task.parameter == kParameters) {
    const int source = scene_.rules.coordinator;
    if (is_coordinator()) {
      task.answer.checksums.push_back({.source = source, .at_source = true, .digest = task.sent});
    }
    if (engine) {
      task.answer.checksums.push_back({.source = source, .digest = task.received});
    }
    return true;
  }

  if (loses_wire(task)) {
    return true;
  }
  if (!task.is_posted && !scene_.network.is_isolated(id())) {
    post(task);
    task.sent += request_.version;
    if (engine) {
      (is_staged() ? engine->twins : engine->weights)[task.parameter] = kGarbage;
    }
  }
  participant.set_starved(true);
  return false;
}

void Rank::begin_transfer() {
  if (engine && !is_staged()) {
    engine->shut(writes_);
  }
  require(wire_ != nullptr, "rank ", id(), " is to transfer without a connection");
  require((writes_ & ~linked_).none(), "rank ", id(), " is to transfer without a handshake");
}

bool Rank::loses_wire(Task& task) {
  if (!task.is_broken && wire_ != nullptr && !(task.is_posted && neighbour_has_aborted())) {
    return false;
  }
  const Fault fault{.kind = Fault::Kind::transport,
                    .rank = id(),
                    .message = text("rank ", id(), " lost its connection"),
                    .is_echo = !task.is_broken};
  participant.note_wire_fault(fault);
  abort_wire();
  task.answer.fault = fault;
  return true;
}

void Rank::post(Task& task) {
  task.is_posted = true;
  ++wire_->posted[id()];
  participant.note_progress();
  if (is_coordinator()) {
    wire_->buckets.push_back(request_.version);
  }
}

/// After a layout has thrown, the rank only relays.
void Rank::deliver(Task& task) {
  const Version bucket = task.is_damaged ? kGarbage : wire_->buckets.at(wire_->posted[id()] - 1);
  task.received += bucket;
  if (engine && !task.answer.fault) {
    (is_staged() ? engine->twins : engine->weights)[task.parameter] = bucket;
  }
  task.is_posted = false;
  ++task.parameter;
  participant.note_progress();
  participant.set_starved(false);
}

bool Rank::round_is_complete() const {
  const std::size_t round = wire_->posted[id()];
  return !scene_.network.is_isolated(id()) && std::ranges::all_of(team_.mates, [&](const auto& it) {
    return wire_->posted[it.first] >= round;
  });
}

bool Rank::neighbour_has_aborted() const {
  const auto self = team_.mates.find(id());
  const auto is_missed = [&](int rank) {
    return wire_->aborted.contains(rank) && !scene_.network.is_isolated(rank);
  };
  return scene_.wires_break && !scene_.network.is_isolated(id()) &&
         ((self != team_.mates.begin() && is_missed(std::prev(self)->first)) ||
          (std::next(self) != team_.mates.end() && is_missed(std::next(self)->first)));
}

void Rank::abort_wire() {
  if (wire_ != nullptr) {
    std::exchange(wire_, nullptr)->aborted.insert(id());
  }
}

}  // namespace weightcast::commit::simulation
