// Adds up an attempt's times and bytes, for its report.
#pragma once

#include <map>

#include "protocol/messages.hpp"

namespace weightcast::protocol {

class Ledger {
 public:
  explicit Ledger(Time announced = {}) : announced_(announced), phase_began_(announced) {}

  void begin_phase(Phase phase, Time now);
  void add(int rank, const Answer& answer, Time now);
  /// Of the ranks that are still in the team.
  [[nodiscard]] Account close(const Team& team, Time now);

 private:
  Account account_;
  std::map<int, double> busy_seconds_;
  Time announced_;
  Phase phase_ = Phase::prepare;
  Time phase_began_;
};

}  // namespace weightcast::protocol
