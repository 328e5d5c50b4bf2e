#include "protocol/watch.hpp"

#include <algorithm>
#include <utility>

#include "base/text.hpp"

namespace weightcast::protocol {
namespace {

/// A rank whose connection has broken too needs no more than this to say that it is alive.
constexpr Seconds kLongestRollCall{10};

constexpr const char* kCheckAlive =
    "check that it is alive, and calls update(), receive() or serve()";

}  // namespace

void Watch::begin(const std::vector<int>& ranks, bool minds_standstill, Time now) {
  followers_.clear();
  for (const int rank : ranks) {
    followers_[rank].last_heard = now;
  }
  minds_standstill_ = minds_standstill;
}

void Watch::forget_dropped() {
  std::erase_if(followers_, [&](const auto& entry) { return !team_.has(entry.first); });
}

void Watch::begin_phase(Phase phase, Time now) {
  for (auto& [rank, follower] : followers_) {
    follower.has_answered = follower.heartbeat.starved = false;
    follower.heartbeat.answers_roll_call = false;
  }
  phase_ = phase;
  last_progress_ = now;
  roll_call_.reset();
}

void Watch::hear(int rank, const Heartbeat& heartbeat, Time now) {
  Follower& follower = followers_.at(rank);
  if (heartbeat.progress != follower.heartbeat.progress) {
    last_progress_ = now;
  }
  follower.heartbeat = heartbeat;
  follower.last_heard = now;
}

void Watch::hear_answer(int rank, Time now) {
  Follower& follower = followers_.at(rank);
  follower.has_answered = true;
  follower.last_heard = last_progress_ = now;
}

void Watch::overlook(Time::duration gap, Time now) {
  const auto postpone = [&](Time& time) { time = std::min(time + gap, now); };
  for (auto& [rank, follower] : followers_) {
    postpone(follower.last_heard);
  }
  postpone(last_progress_);
  if (roll_call_) {
    postpone(roll_call_->since);
  }
}

void Watch::call_roll(Fault fault, Time now) { roll_call_ = {std::move(fault), now}; }

std::optional<Verdict> Watch::blame(Fault::Kind kind, const auto& is_guilty, const char* offence,
                                    const char* remedy) const {
  Verdict verdict;
  std::vector<std::string> names;
  for (const auto& [rank, follower] : followers_) {
    if (is_guilty(follower)) {
      verdict.culprits.push_back(rank);
      names.push_back(team_.name(rank));
    }
  }
  if (names.empty()) {
    return std::nullopt;
  }
  verdict.fault = {kind, verdict.culprits.front(),
                   text(abridged(names), offence, " while ", doing(phase_), " (the timeout is ",
                        rules_.timeout.count(), " s); ", remedy)};
  return verdict;
}

std::optional<Verdict> Watch::judge(Time now) const {
  // Once all is at a standstill, a shorter silence is enough to single a rank out.
  const bool standstill = minds_standstill_ && now - last_progress_ >= rules_.timeout;
  const bool roll_is_called =
      roll_call_ && now - roll_call_->since >= std::min(rules_.timeout / 2, kLongestRollCall);
  const auto is_silent = [&](const Follower& follower) {
    return now - follower.last_heard >= rules_.timeout / (standstill ? 2 : 1) ||
           (roll_is_called && !follower.heartbeat.answers_roll_call);
  };
  if (auto verdict = blame(Fault::Kind::lost, is_silent, " did not answer", kCheckAlive)) {
    return verdict;
  }
  if (roll_call_) {
    const bool all_alive = std::ranges::all_of(
        followers_, [](const auto& entry) { return entry.second.heartbeat.answers_roll_call; });
    return all_alive ? std::optional(Verdict{roll_call_->fault}) : std::nullopt;
  }
  return standstill ? judge_standstill() : std::nullopt;
}

std::optional<Verdict> Watch::judge_standstill() const {
  if (auto verdict = blame(
          Fault::Kind::stalled,
          [](const Follower& it) { return !it.has_answered && !it.heartbeat.starved; },
          " made no progress",
          "look for a step, hook or layout that is stuck, or raise the timeout")) {
    return verdict;
  }
  std::optional<Verdict> verdict = blame(
      Fault::Kind::stalled, [](const Follower& it) { return !it.has_answered; },
      " waited for the network in vain", "check the links between the hosts, or raise the timeout");
  if (verdict) {
    verdict->culprits.clear();  // they are its victims
  }
  return verdict;
}

}  // namespace weightcast::protocol
