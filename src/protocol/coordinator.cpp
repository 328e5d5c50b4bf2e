#include "protocol/coordinator.hpp"

#include <algorithm>
#include <utility>

#include "base/text.hpp"

namespace weightcast::protocol {

void Coordinator::announce(Attempt attempt, Request request, Time now) {
  running_ = true;
  announced_ = last_pulse_ = now;
  order_ = {.attempt = attempt, .request = std::move(request)};
  followers_.assign(team_.size(), {.answer = {}, .last_heard = now, .heartbeat = {}});
  give_order(now);
  order_.request.subset.reset();  // it may be long, and has been said

  if (auto doom = doomed_.extract(attempt)) {
    conclude(std::move(doom.mapped()), now);
  }
  mind_departures(now);
}

void Coordinator::hear(int from, const Answer& answer, Time now) {
  if (!running_ || answer.attempt != order_.attempt || answer.phase != order_.phase ||
      followers_[from].answer) {
    return;
  }
  followers_[from].answer = answer;
  followers_[from].last_heard = last_progress_ = now;
  --unanswered_;
  if (answer.fault && answer.fault->stalls_others()) {
    conclude(answer.fault, now);
  } else if (unanswered_ == 0) {
    advance(now);
  }
}

void Coordinator::hear(int from, const Heartbeat& heartbeat, Time now) {
  if (!running_ || heartbeat.attempt != order_.attempt) {
    return;
  }
  Follower& follower = followers_[from];
  if (heartbeat.progress != follower.heartbeat.progress) {
    last_progress_ = now;
  }
  follower.heartbeat = heartbeat;
  follower.last_heard = now;
}

void Coordinator::hear(int /*from*/, const Withdrawal& withdrawal, Time now) {
  if (withdrawal.attempt > order_.attempt) {
    doomed_.emplace(withdrawal.attempt, withdrawal.fault);
  } else if (running_ && withdrawal.attempt == order_.attempt) {
    conclude(withdrawal.fault, now);
  }
}

void Coordinator::hear(int from, const Farewell& /*farewell*/, Time now) {
  departed_.push_back(from);
  mind_departures(now);
}

void Coordinator::tick(Time now) {
  if (!running_) {
    return;
  }
  if (std::optional<Fault> stall = find_stall(now)) {
    conclude(std::move(stall), now);
  } else if (now - last_pulse_ >= team_.heartbeat_interval()) {
    last_pulse_ = now;
    tell_all(Pulse{});
  }
}

void Coordinator::mind_departures(Time now) {
  const auto needed = std::ranges::find_if(departed_, [&](int rank) { return takes_part(rank); });
  if (running_ && needed != departed_.end()) {
    conclude(departure_of(*needed), now);
  }
}

void Coordinator::give_order(Time now) {
  std::vector<std::uint64_t> steps_by_engine(team_.size());
  std::vector<Bytes> digests;
  for (int rank = 0; rank < team_.size(); ++rank) {
    if (std::optional<Answer> answer = std::exchange(followers_[rank].answer, {})) {
      std::uint64_t& steps = steps_by_engine[team_.engines[rank]];
      steps = std::max(steps, answer->steps);
      order_.reconnect |= answer->disconnected;
      if (order_.phase == Phase::compare) {
        digests.push_back(std::move(answer->payload));
      } else if (rank == team_.coordinator) {
        order_.invitation = std::move(answer->payload);
      }
    }
  }
  unanswered_ = 0;
  for (int rank = 0; rank < team_.size(); ++rank) {
    if (!takes_part(rank)) {
      followers_[rank].answer.emplace();
      continue;
    }
    ++unanswered_;
    order_.steps = steps_by_engine[team_.engines[rank]];
    Order order = order_;
    if (rank == team_.coordinator) {
      order.digests.swap(digests);
    }
    outbox_.emplace_back(rank, std::move(order));
  }
  last_progress_ = now;
}

void Coordinator::advance(Time now) {
  std::optional<Fault> refusal = first_refusal();
  if (refusal || is_errand() || order_.phase == Phase::resume || order_.phase == Phase::compare) {
    conclude(std::move(refusal), now);
  } else {
    order_.phase =
        order_.request.kind == Request::Kind::check ? Phase::compare : after(order_.phase);
    give_order(now);
  }
}

void Coordinator::conclude(std::optional<Fault> fault, Time now) {
  Outcome outcome{.attempt = order_.attempt,
                  .reached = order_.phase,
                  .fault = std::move(fault),
                  .seconds = Seconds(now - announced_).count()};
  outcome.all_answered = unanswered_ == 0 && !(outcome.fault && outcome.fault->stalls_others());
  for (const Follower& follower : followers_) {
    const Tally tally = follower.answer ? follower.answer->tally : Tally{};
    Tally& highest = outcome.highest;
    highest = {std::max(highest.pause_seconds, tally.pause_seconds),
               std::max(highest.bytes_sent, tally.bytes_sent),
               std::max(highest.bytes_received, tally.bytes_received),
               highest.changed || tally.changed};
  }
  running_ = false;
  tell_all(outcome);
}

std::optional<Fault> Coordinator::first_refusal() const {
  for (const Follower& follower : followers_) {
    if (follower.answer && follower.answer->fault) {
      return follower.answer->fault;
    }
  }
  return std::nullopt;
}

std::optional<Fault> Coordinator::find_stall(Time now) const {
  const auto silent_for = [&](Seconds span) {
    return [=](const Follower& follower) { return now - follower.last_heard >= span; };
  };
  const auto blame = [&](Fault::Kind kind, const auto& is_guilty, const char* offence,
                         const char* remedy) -> std::optional<Fault> {
    std::vector<std::string> names;
    int first = 0;
    for (int rank = team_.size() - 1; rank >= 0; --rank) {
      if (!followers_[rank].answer && is_guilty(followers_[rank])) {
        names.push_back(text("rank ", first = rank));
      }
    }
    if (names.empty()) {
      return std::nullopt;
    }
    std::ranges::reverse(names);
    const std::optional<Fault> earlier = first_refusal();
    return Fault{kind, first,
                 text(abridged(names), offence, " while ", doing(order_.phase), " (the timeout is ",
                      team_.timeout.count(), " s); ", remedy,
                      earlier ? "\nBefore that: " + earlier->message : "")};
  };

  // Once all is at a standstill, a shorter silence is enough to single a rank out.
  const bool standstill = !is_errand() && now - last_progress_ >= team_.timeout;
  if (auto fault = blame(Fault::Kind::lost, silent_for(team_.timeout / (standstill ? 2 : 1)),
                         " did not answer",
                         "check that it is alive, and calls update(), receive() or serve()")) {
    return fault;
  }
  if (!standstill) {
    return std::nullopt;
  }
  if (auto fault = blame(
          Fault::Kind::stalled,
          [](const Follower& follower) { return !follower.heartbeat.starved; }, " made no progress",
          "look for a step, hook or layout that is stuck, or raise the timeout")) {
    return fault;
  }
  return blame(
      Fault::Kind::stalled, [](const Follower&) { return true; }, " waited for the network in vain",
      "check the links between the hosts, or raise the timeout");
}

void Coordinator::tell_all(const Message& message) {
  for (int rank = 0; rank < team_.size(); ++rank) {
    if (takes_part(rank)) {
      outbox_.emplace_back(rank, message);
    }
  }
}

}  // namespace weightcast::protocol
