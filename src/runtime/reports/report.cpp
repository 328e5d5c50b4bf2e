#include "runtime/reports/report.hpp"

namespace weightcast::runtime {

Report report_of(const commit::UpdateStats& stats, Version version, std::int64_t buckets) {
  using enum commit::Phase;
  std::map<commit::Phase, double> seconds = stats.phase_seconds;
  Report report{
      .version = version,
      .seconds = stats.seconds,
      .pause_seconds = stats.highest.pause_seconds,
      .phases = {.prepare = seconds[prepare] + seconds[read] + seconds[prepare_workers] +
                            seconds[exchange] + seconds[connect],
                 .drain = seconds[pause_servers] + seconds[hold] + seconds[pause],
                 .transfer = seconds[handshake] + seconds[transfer] + seconds[finish_servers],
                 .resume = seconds[resume] + seconds[resume_servers]},
      .slowest_rank = stats.slowest_rank,
      .slowest_seconds = stats.slowest_seconds,
      .bytes_sent_max = stats.highest.bytes_sent,
      .bytes_received_max = stats.highest.bytes_received,
      .buckets = buckets,
      .delta_buckets = stats.highest.patches,
      .dense_bytes = stats.highest.dense_bytes,
      .engines = stats.engines,
      .joined = stats.joined,
      .changed = stats.highest.changed,
      .diverged = stats.diverged};
  for (const membership::Drop& drop : stats.dropped) {
    report.dropped.push_back({drop.engine_number, drop.ranks, drop.reason});
  }
  return report;
}

}  // namespace weightcast::runtime
