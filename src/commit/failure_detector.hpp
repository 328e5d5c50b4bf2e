// Keeps the coordinator's deadlines, and finds who is to blame when one passes.
#pragma once

#include <map>
#include <optional>
#include <set>
#include <vector>

#include "commit/messages.hpp"

namespace weightcast::commit {

class FailureDetector {
 public:
  /// Both must outlive it.
  FailureDetector(const Rules& rules, const View& view) : rules_(rules), view_(view) {}

  void begin_attempt() { monitored_.clear(); }
  /// The `monitored` ranks, which are sorted, must send heartbeats, and the `awaited` ones must
  /// answer too. Unless it `requires_progress`, their work has no deadline.
  void begin_phase(Phase phase, const std::vector<int>& monitored, const std::set<int>& awaited,
                   bool requires_progress, Time now);
  /// Stops monitoring the ranks that have left the view. The silence of the others still counts.
  void forget_dropped();
  [[nodiscard]] bool monitors(int rank) const { return monitored_.contains(rank); }

  void hear(int rank, const Heartbeat& heartbeat, Time now);
  void hear_progress(int rank, Time now);
  void hear_answer(int rank, Time now);
  /// The rank cannot be expected to speak yet, so its silence so far does not count.
  void excuse_silence(int rank, Time now) { monitored_.at(rank).last_heard = now; }
  /// Postpones all deadlines by `gap`, the time for which the coordinator itself was frozen.
  void excuse_freeze(Time::duration gap, Time now);

  /// Call this when a rank reports a broken connection. That fault is the verdict only if every
  /// rank answers the probe. Otherwise the silent ranks are blamed.
  void start_probe(Fault fault, Time now);
  [[nodiscard]] bool is_probing() const { return probe_.has_value(); }

  [[nodiscard]] std::optional<Diagnosis> judge(Time now) const;

  /// Whether that rank is silent, or lately was, for half the timeout. The coordinator's own rank
  /// counts as silent for the time that it was frozen.
  [[nodiscard]] bool was_away(int rank, Time now) const;
  /// Blames every rank that `was_away` at once. If it was the coordinator that was cut off, they
  /// are then too many to drop.
  [[nodiscard]] std::optional<Diagnosis> blame_those_away(Time now) const;

 private:
  struct Monitored {
    Time last_heard;
    std::optional<Time> came_back = std::nullopt;  // when its last long silence ended
    Heartbeat heartbeat = {};
    bool has_answered = false;
  };
  struct Probe {
    Fault fault;
    Time since;
  };

  [[nodiscard]] std::optional<Diagnosis> blame(Fault::Kind kind, const auto& is_suspect,
                                               const char* symptom, const char* remedy) const;
  [[nodiscard]] std::optional<Diagnosis> blame_for_silence(const auto& is_suspect) const;
  [[nodiscard]] Fault trace_to_cause(const Fault& first_heard) const;
  [[nodiscard]] std::optional<Diagnosis> judge_standstill() const;
  [[nodiscard]] bool was_away(const Monitored& monitored, Time now) const;
  void note_sign_of_life(Monitored& monitored, Time now) const;

  const Rules& rules_;
  const View& view_;
  std::map<int, Monitored> monitored_;
  bool requires_progress_ = true;
  Phase phase_ = Phase::prepare;
  Time last_progress_;
  std::optional<Time> thawed_;  // when the coordinator last came out of a long freeze
  std::optional<Probe> probe_;
};

}  // namespace weightcast::commit
