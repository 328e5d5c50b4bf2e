// How processes find one another. Trainer rank 0 puts up a notice, the others apply to it, and it
// answers them all alike. Applications go to its own mailbox, so a later World never sees old ones.
#pragma once

#include <cstdint>
#include <functional>

#include "control/post_office.hpp"
#include "weightcast/options.hpp"
#include "world/lobby_mail.hpp"
#include "world/waiting_room.hpp"

namespace weightcast::world {

struct Joining {
  Applicant self;
  Seconds timeout;
  std::function<void()> on_wait = {};
  BuildId build = build_id();  ///< tests give another
  bool is_elastic = false;     ///< only trainer rank 0's counts
};

struct Admission {
  Welcome welcome;
  /// On trainer rank 0 of an elastic World, those who have yet to be answered.
  WaitingRoom others = {};
};

/// Returns once every seat is taken, or a late one is granted. Throws PlanError if the seats
/// conflict, LostRankError if time runs out, HookError if trainer rank 0 gave up, a Failure if the
/// store fails, and what `on_wait` throws.
[[nodiscard]] Admission join(control::PostOffice& office, const Joining& joining);

}  // namespace weightcast::world
