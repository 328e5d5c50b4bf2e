#include "commit/failure_detector.hpp"

#include <algorithm>
#include <utility>

#include "base/text.hpp"

namespace weightcast::commit {
namespace {

/// A live rank answers a probe within this time, even if its own transport has failed too.
constexpr Seconds kLongestProbe{10};

}  // namespace

void FailureDetector::begin_phase(Phase phase, const std::vector<int>& monitored,
                                  const std::set<int>& awaited, bool requires_progress, Time now) {
  std::erase_if(monitored_,
                [&](const auto& it) { return !std::ranges::binary_search(monitored, it.first); });
  for (const int rank : monitored) {
    Monitored& one = monitored_.try_emplace(rank, Monitored{now}).first->second;
    one.has_answered = !awaited.contains(rank);
    one.heartbeat.starved = one.heartbeat.answers_probe = false;
  }
  phase_ = phase;
  requires_progress_ = requires_progress;
  last_progress_ = now;
  probe_.reset();
}

void FailureDetector::forget_dropped() {
  std::erase_if(monitored_, [&](const auto& entry) { return !view_.has(entry.first); });
}

void FailureDetector::hear(int rank, const Heartbeat& heartbeat, Time now) {
  Monitored& monitored = monitored_.at(rank);
  if (heartbeat.progress != monitored.heartbeat.progress) {
    last_progress_ = now;
  }
  monitored.heartbeat = heartbeat;
  note_sign_of_life(monitored, now);
}

void FailureDetector::hear_progress(int rank, Time now) {
  last_progress_ = now;
  note_sign_of_life(monitored_.at(rank), now);
}

void FailureDetector::hear_answer(int rank, Time now) {
  monitored_.at(rank).has_answered = true;
  hear_progress(rank, now);
}

void FailureDetector::note_sign_of_life(Monitored& monitored, Time now) const {
  if (now - std::exchange(monitored.last_heard, now) >= rules_.timeout / 2) {
    monitored.came_back = now;
  }
}

void FailureDetector::excuse_freeze(Time::duration gap, Time now) {
  const auto postpone = [&](Time& time) { time = std::min(time + gap, now); };
  for (auto& [rank, monitored] : monitored_) {
    postpone(monitored.last_heard);
    if (monitored.came_back > now - gap) {
      monitored.came_back.reset();  // it was the coordinator that was silent, not this rank
    }
  }
  if (gap >= rules_.timeout / 2) {
    thawed_ = now;
  }
  postpone(last_progress_);
  if (probe_) {
    postpone(probe_->since);
  }
}

void FailureDetector::start_probe(Fault fault, Time now) { probe_ = {std::move(fault), now}; }

std::optional<Diagnosis> FailureDetector::blame(Fault::Kind kind, const auto& is_suspect,
                                                const char* symptom, const char* remedy) const {
  Diagnosis diagnosis;
  std::vector<std::string> names;
  for (const auto& [rank, monitored] : monitored_) {
    if (is_suspect(monitored)) {
      diagnosis.culprits.push_back(rank);
      names.push_back(view_.name(rank));
    }
  }
  if (names.empty()) {
    return std::nullopt;
  }
  diagnosis.fault = {kind, diagnosis.culprits.front(),
                     text(abridged(names), symptom, " while ", doing(phase_), " (the timeout is ",
                          rules_.timeout.count(), " s); ", remedy)};
  return diagnosis;
}

std::optional<Diagnosis> FailureDetector::blame_for_silence(const auto& is_suspect) const {
  return blame(Fault::Kind::lost, is_suspect, " did not answer",
               "check that it is alive, and calls update(), receive() or serve()");
}

bool FailureDetector::was_away(const Monitored& monitored, Time now) const {
  return now - monitored.last_heard >= rules_.timeout / 2 ||
         (monitored.came_back && now - *monitored.came_back < rules_.timeout);
}

bool FailureDetector::was_away(int rank, Time now) const {
  return was_away(monitored_.at(rank), now) ||
         (rank == rules_.coordinator && thawed_ && now - *thawed_ < rules_.timeout);
}

std::optional<Diagnosis> FailureDetector::blame_those_away(Time now) const {
  return blame_for_silence([&](const Monitored& monitored) { return was_away(monitored, now); });
}

std::optional<Diagnosis> FailureDetector::judge(Time now) const {
  // When no rank makes progress, a shorter silence is enough to blame a rank, even if that silence
  // has just ended: the others have had no time to recover from it.
  const bool standstill = requires_progress_ && now - last_progress_ >= rules_.timeout;
  if (auto diagnosis = standstill ? blame_those_away(now) : std::nullopt) {
    return diagnosis;
  }
  // Ranks that fall silent together were last heard up to a heartbeat apart. Judged one by one,
  // they would be dropped down to `min_engines` whenever the coordinator is cut off.
  const bool time_is_up = std::ranges::any_of(
      monitored_, [&](const auto& it) { return now - it.second.last_heard >= rules_.timeout; });
  const bool probe_has_expired =
      probe_ && now - probe_->since >= std::min(rules_.timeout / 2, kLongestProbe);
  const auto is_silent = [&](const Monitored& monitored) {
    return (time_is_up &&
            now - monitored.last_heard >= rules_.timeout - (2 * rules_.heartbeat_interval())) ||
           (probe_has_expired && !monitored.heartbeat.answers_probe);
  };
  if (auto diagnosis = blame_for_silence(is_silent)) {
    return diagnosis;
  }
  if (probe_) {
    const bool all_alive = std::ranges::all_of(
        monitored_, [](const auto& entry) { return entry.second.heartbeat.answers_probe; });
    return all_alive ? std::optional(Diagnosis{trace_to_cause(probe_->fault)}) : std::nullopt;
  }
  return standstill ? judge_standstill() : std::nullopt;
}

/// A rank whose transport fails aborts its connection. Its peers may report the closed connection
/// first, so this looks for the original fault.
Fault FailureDetector::trace_to_cause(const Fault& first_heard) const {
  for (const auto& [rank, monitored] : monitored_) {
    const std::optional<Fault>& fault = monitored.heartbeat.transport_fault;
    if (first_heard.is_echo && fault && !fault->is_echo) {
      return *fault;
    }
  }
  return first_heard;
}

std::optional<Diagnosis> FailureDetector::judge_standstill() const {
  if (auto diagnosis = blame(
          Fault::Kind::stalled,
          [](const Monitored& it) { return !it.has_answered && !it.heartbeat.starved; },
          " made no progress",
          "look for a step, hook or layout that is stuck, or raise the timeout")) {
    return diagnosis;
  }
  std::optional<Diagnosis> diagnosis = blame(
      Fault::Kind::stalled, [](const Monitored& it) { return !it.has_answered; },
      " waited for data that never came",
      "check the links between the hosts, or raise the timeout");
  if (diagnosis) {
    diagnosis->culprits.clear();  // the ranks that wait are not the cause
  }
  return diagnosis;
}

}  // namespace weightcast::commit
