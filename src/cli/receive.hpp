#pragma once

#include <optional>
#include <stop_token>

#include "base/text.hpp"
#include "cli/job.hpp"
#include "weightcast/broadcaster.hpp"

namespace weightcast::cli {

/// The library waits for ever, but here the trainer is known to be ready. `leader` is the job's
/// number for its first rank.
inline Report receive(Broadcaster& broadcaster, const Job& job, int leader = 0) {
  std::stop_source stop;
  const Watchdog deadline(job.patience_with_leader(), [&] { stop.request_stop(); });
  if (const std::optional<Report> report = broadcaster.receive(stop.get_token())) {
    return *report;
  }
  throw LostRankError(leader,
                      text(job.name(leader), stop.stop_requested() ? " fell silent" : " has gone",
                           " between updates"));
}

}  // namespace weightcast::cli
