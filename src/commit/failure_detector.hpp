// Keeps the coordinator's deadlines, and finds who is to blame when one passes.
#pragma once

#include <map>
#include <optional>
#include <vector>

#include "commit/messages.hpp"

namespace weightcast::commit {

class FailureDetector {
 public:
  /// Both must outlive it.
  FailureDetector(const Rules& rules, const Team& team) : rules_(rules), team_(team) {}

  /// Begins an attempt. An errand's work has no deadline, so it does not mind a standstill.
  void begin(const std::vector<int>& ranks, bool minds_standstill, Time now);
  /// Goes on without the ranks that have left the team. Those that were silent stay so.
  void forget_dropped();
  void begin_phase(Phase phase, Time now);

  void hear(int rank, const Heartbeat& heartbeat, Time now);
  void hear_answer(int rank, Time now);
  /// The coordinator was itself frozen for that long.
  void overlook(Time::duration gap, Time now);

  /// Some rank met a broken connection. The fault stands only if every rank proves to be alive.
  void start_probe(Fault fault, Time now);
  [[nodiscard]] bool is_probing() const { return probe_.has_value(); }

  [[nodiscard]] std::optional<Diagnosis> judge(Time now) const;

  /// Whether that rank is silent, or lately was, for half the timeout. The coordinator's own rank
  /// is so when it was frozen.
  [[nodiscard]] bool was_away(int rank, Time now) const;
  /// Against all such ranks together: if the coordinator was cut off, they are too many to drop.
  [[nodiscard]] std::optional<Diagnosis> blame_those_away(Time now) const;

 private:
  struct Monitored {
    Time last_heard;
    std::optional<Time> came_back = std::nullopt;  // from a long silence
    Heartbeat heartbeat = {};
    bool has_answered = false;
  };
  struct Probe {
    Fault fault;
    Time since;
  };

  [[nodiscard]] std::optional<Diagnosis> blame(Fault::Kind kind, const auto& is_guilty,
                                               const char* offence, const char* remedy) const;
  [[nodiscard]] std::optional<Diagnosis> blame_for_silence(const auto& is_guilty) const;
  [[nodiscard]] Fault trace_to_cause(const Fault& first_heard) const;
  [[nodiscard]] std::optional<Diagnosis> judge_standstill() const;
  [[nodiscard]] bool was_away(const Monitored& monitored, Time now) const;
  void note_sign_of_life(Monitored& monitored, Time now) const;

  const Rules& rules_;
  const Team& team_;
  std::map<int, Monitored> monitored_;
  bool minds_standstill_ = true;
  Phase phase_ = Phase::prepare;
  Time last_progress_;
  std::optional<Time> thawed_;  // when the coordinator last did, after a long freeze
  std::optional<Probe> probe_;
};

}  // namespace weightcast::commit
