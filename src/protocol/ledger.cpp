#include "protocol/ledger.hpp"

#include <algorithm>
#include <utility>

namespace weightcast::protocol {

void Ledger::begin_phase(Phase phase, Time now) {
  account_.phase_seconds[std::exchange(phase_, phase)] +=
      Seconds(now - std::exchange(phase_began_, now)).count();
}

void Ledger::add(int rank, const Answer& answer, Time now) {
  busy_seconds_[rank] += answer.busy_seconds;
  const double arrival = Seconds(now - announced_).count();
  for (const Span& span : answer.spans) {
    account_.spans[rank].push_back(
        {span.name, span.begin + arrival, span.end + arrival, span.bytes});
  }
  Tally& highest = account_.highest;
  highest = {std::max(highest.pause_seconds, answer.tally.pause_seconds),
             std::max(highest.bytes_sent, answer.tally.bytes_sent),
             std::max(highest.bytes_received, answer.tally.bytes_received),
             highest.changed || answer.tally.changed, highest.patches + answer.tally.patches};
}

Account Ledger::close(const Team& team, Time now) {
  begin_phase(phase_, now);
  account_.seconds = Seconds(now - announced_).count();
  account_.engines = team.count_engines();
  for (const auto& [rank, seconds] : busy_seconds_) {
    if (team.has(rank) && seconds > account_.slowest_seconds) {
      account_.slowest_rank = rank;
      account_.slowest_seconds = seconds;
    }
  }
  return std::move(account_);
}

}  // namespace weightcast::protocol
