// Adds up an attempt's times and bytes, for its report.
#pragma once

#include <map>

#include "commit/messages.hpp"

namespace weightcast::commit {

class StatsCollector {
 public:
  explicit StatsCollector(Time announced = {}) : announced_(announced), phase_began_(announced) {}

  void begin_phase(Phase phase, Time now);
  void add(int rank, const Answer& answer, Time now);
  /// The figures so far. The slowest rank is one of those that are still in the view.
  [[nodiscard]] UpdateStats total(const View& view, Time now);

 private:
  UpdateStats stats_;
  std::map<int, double> busy_seconds_;
  std::optional<DenseCause> no_base_;  // the most telling cause that any rank gave
  Time announced_;
  Phase phase_ = Phase::prepare;
  Time phase_began_;
  std::optional<Time> servers_paused_;
};

}  // namespace weightcast::commit
