#include "commit/stats_collector.hpp"

#include <algorithm>
#include <utility>

namespace weightcast::commit {

void StatsCollector::begin_phase(Phase phase, Time now) {
  stats_.phase_seconds[std::exchange(phase_, phase)] +=
      Seconds(now - std::exchange(phase_began_, now)).count();
}

void StatsCollector::add(int rank, const Answer& answer, Time now) {
  busy_seconds_[rank] += answer.busy_seconds;
  const double arrival = Seconds(now - announced_).count();
  for (const Span& span : answer.spans) {
    stats_.spans[rank].push_back({span.name, span.begin + arrival, span.end + arrival, span.bytes});
  }
  RankStats& highest = stats_.highest;
  highest = {std::max(highest.pause_seconds, answer.stats.pause_seconds),
             std::max(highest.bytes_sent, answer.stats.bytes_sent),
             std::max(highest.bytes_received, answer.stats.bytes_received),
             highest.changed || answer.stats.changed, highest.patches + answer.stats.patches};
}

UpdateStats StatsCollector::close(const Team& team, Time now) {
  begin_phase(phase_, now);
  stats_.seconds = Seconds(now - announced_).count();
  stats_.engines = team.count_engines();
  for (const auto& [rank, seconds] : busy_seconds_) {
    if (team.has(rank) && seconds > stats_.slowest_seconds) {
      stats_.slowest_rank = rank;
      stats_.slowest_seconds = seconds;
    }
  }
  return std::move(stats_);
}

}  // namespace weightcast::commit
