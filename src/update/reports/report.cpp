#include "update/reports/report.hpp"

namespace weightcast::update {

Report report_of(const protocol::Account& account, Version version, std::int64_t buckets) {
  using enum protocol::Phase;
  std::map<protocol::Phase, double> seconds = account.phase_seconds;
  Report report{
      .version = version,
      .seconds = account.seconds,
      .pause_seconds = account.highest.pause_seconds,
      .phases = {.prepare = seconds[prepare] + seconds[read] + seconds[invite] + seconds[connect],
                 .drain = seconds[hold] + seconds[pause],
                 .transfer = seconds[handshake] + seconds[transfer],
                 .resume = seconds[resume]},
      .slowest_rank = account.slowest_rank,
      .slowest_seconds = account.slowest_seconds,
      .bytes_sent_max = account.highest.bytes_sent,
      .bytes_received_max = account.highest.bytes_received,
      .buckets = buckets,
      .delta_buckets = account.highest.patches,
      .engines = account.engines,
      .joined = account.joined,
      .changed = account.highest.changed,
      .diverged = account.diverged};
  for (const protocol::Drop& drop : account.dropped) {
    report.dropped.push_back({drop.engine_number, drop.ranks, drop.reason});
  }
  return report;
}

}  // namespace weightcast::update
