#include "commit/stats_collector.hpp"

#include <algorithm>
#include <utility>

namespace weightcast::commit {

void StatsCollector::begin_phase(Phase phase, Time now) {
  if (phase == Phase::pause_servers) {
    servers_paused_ = servers_paused_.value_or(now);
  }
  stats_.phase_seconds[std::exchange(phase_, phase)] +=
      Seconds(now - std::exchange(phase_began_, now)).count();
}

void StatsCollector::add(int rank, const Answer& answer, Time now) {
  busy_seconds_[rank] += answer.busy_seconds;
  const double arrival = Seconds(now - announced_).count();
  for (const Span& span : answer.spans) {
    stats_.spans[rank].push_back({span.name, span.begin + arrival, span.end + arrival, span.bytes});
  }
  if (const auto* prepared = std::get_if<Prepared>(&answer.reply)) {
    if (const std::optional<DenseCause> cause = prepared->delta.no_base) {
      no_base_ = std::min(no_base_.value_or(*cause), *cause);
    }
  }
  if (const auto* own = std::get_if<RankStats>(&answer.reply)) {
    RankStats& highest = stats_.highest;
    highest.pause_seconds = std::max(highest.pause_seconds, own->pause_seconds);
    highest.bytes_sent = std::max(highest.bytes_sent, own->bytes_sent);
    highest.bytes_received = std::max(highest.bytes_received, own->bytes_received);
    highest.changed |= own->changed;
    highest.patches += own->patches;
    for (const auto& [cause, bytes] : own->dense_bytes) {
      highest.dense_bytes[cause] += bytes;
    }
    if (own->baseless_bytes > 0) {
      // If no rank gave a cause, the ranks hold different bases, which happens only after a
      // failure.
      highest.dense_bytes[no_base_.value_or(DenseCause::after_failure)] += own->baseless_bytes;
    }
  }
}

UpdateStats StatsCollector::total(const View& view, Time now) {
  begin_phase(phase_, now);
  stats_.seconds = Seconds(now - announced_).count();
  if (servers_paused_) {
    stats_.highest.pause_seconds = Seconds(now - *servers_paused_).count();
  }
  stats_.engines = view.count_engines();
  for (const auto& [rank, seconds] : busy_seconds_) {
    if (view.has(rank) && seconds > stats_.slowest_seconds) {
      stats_.slowest_rank = rank;
      stats_.slowest_seconds = seconds;
    }
  }
  return stats_;
}

}  // namespace weightcast::commit
