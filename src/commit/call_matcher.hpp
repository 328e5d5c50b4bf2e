// Pairs a trainer rank's calls with the attempts that the coordinator announces.
//
// Counting calls would not do. One that is refused on one rank alone, or that a rank skips, would
// leave all later calls out of step. So calls are matched by what they ask for.
#pragma once

#include <cstdint>
#include <deque>
#include <optional>

#include "commit/messages.hpp"

namespace weightcast::commit {

class CallMatcher {
 public:
  enum class Decision : std::uint8_t {
    join,     ///< the attempt is this call's; if the two differ, it fails with a PlanError
    skip,     ///< the attempt belongs to a call that this rank has skipped or given up
    give_up,  ///< the coordinator is past this call, and the attempt is for the next one
  };

  /// `end` is the attempt's outcome, or null if the attempt is still running.
  [[nodiscard]] Decision decide(int rank, const Request& own, const Request& announced,
                                const Outcome* end);

  /// Notes a call that ended before it was matched with an attempt. Returns whether to tell the
  /// coordinator, whose equal call then fails at once. A repeated call is not reported, or two
  /// ranks that retry in turn would never meet.
  [[nodiscard]] bool note_abandoned(const Request& own);

 private:
  void remember(const Request& own);

  std::deque<Request> unmatched_;     // this rank's ended calls that the coordinator may yet make
  std::optional<Request> overtaken_;  // the coordinator's call when this rank made another
  // The last call that this rank and the coordinator missed each other in.
  std::optional<Request> last_missed_;
};

}  // namespace weightcast::commit
