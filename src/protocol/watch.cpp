#include "protocol/watch.hpp"

#include <algorithm>
#include <utility>

#include "base/text.hpp"

namespace weightcast::protocol {
namespace {

/// A rank whose connection has broken too needs no more than this to say that it is alive.
constexpr Seconds kLongestRollCall{10};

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
  note_sign_of_life(follower, now);
}

void Watch::hear_answer(int rank, Time now) {
  Follower& follower = followers_.at(rank);
  follower.has_answered = true;
  last_progress_ = now;
  note_sign_of_life(follower, now);
}

void Watch::note_sign_of_life(Follower& follower, Time now) const {
  if (now - std::exchange(follower.last_heard, now) >= rules_.timeout / 2) {
    follower.came_back = now;
  }
}

void Watch::overlook(Time::duration gap, Time now) {
  const auto postpone = [&](Time& time) { time = std::min(time + gap, now); };
  for (auto& [rank, follower] : followers_) {
    postpone(follower.last_heard);
    if (follower.came_back > now - gap) {
      follower.came_back.reset();  // heard since the thaw, so the silence was not its own
    }
  }
  if (gap >= rules_.timeout / 2) {
    thawed_ = now;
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

std::optional<Verdict> Watch::blame_for_silence(const auto& is_guilty) const {
  return blame(Fault::Kind::lost, is_guilty, " did not answer",
               "check that it is alive, and calls update(), receive() or serve()");
}

bool Watch::was_away(const Follower& follower, Time now) const {
  return now - follower.last_heard >= rules_.timeout / 2 ||
         (follower.came_back && now - *follower.came_back < rules_.timeout);
}

bool Watch::was_away(int rank, Time now) const {
  return was_away(followers_.at(rank), now) ||
         (rank == rules_.coordinator && thawed_ && now - *thawed_ < rules_.timeout);
}

std::optional<Verdict> Watch::blame_those_away(Time now) const {
  return blame_for_silence([&](const Follower& follower) { return was_away(follower, now); });
}

std::optional<Verdict> Watch::judge(Time now) const {
  // Once all is at a standstill, a shorter silence is enough to single a rank out, even one that
  // has just ended: the rank has had no time to get the others going again.
  const bool standstill = minds_standstill_ && now - last_progress_ >= rules_.timeout;
  if (auto verdict = standstill ? blame_those_away(now) : std::nullopt) {
    return verdict;
  }
  // Ranks that fall silent together were last heard up to a heartbeat apart. Judged one by one,
  // they would be dropped down to `min_engines` whenever the coordinator is cut off.
  const bool time_is_up = std::ranges::any_of(
      followers_, [&](const auto& it) { return now - it.second.last_heard >= rules_.timeout; });
  const bool roll_is_called =
      roll_call_ && now - roll_call_->since >= std::min(rules_.timeout / 2, kLongestRollCall);
  const auto is_silent = [&](const Follower& follower) {
    return (time_is_up &&
            now - follower.last_heard >= rules_.timeout - (2 * rules_.heartbeat_interval())) ||
           (roll_is_called && !follower.heartbeat.answers_roll_call);
  };
  if (auto verdict = blame_for_silence(is_silent)) {
    return verdict;
  }
  if (roll_call_) {
    const bool all_alive = std::ranges::all_of(
        followers_, [](const auto& entry) { return entry.second.heartbeat.answers_roll_call; });
    return all_alive ? std::optional(Verdict{trace_to_cause(roll_call_->fault)}) : std::nullopt;
  }
  return standstill ? judge_standstill() : std::nullopt;
}

/// A rank whose transport fails aborts it, and its peers may report that before it can.
Fault Watch::trace_to_cause(const Fault& first_heard) const {
  for (const auto& [rank, follower] : followers_) {
    const std::optional<Fault>& fault = follower.heartbeat.wire_fault;
    if (first_heard.is_echo && fault && !fault->is_echo) {
      return *fault;
    }
  }
  return first_heard;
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
