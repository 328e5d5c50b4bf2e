// How processes find one another. Trainer rank 0 puts up a notice, the others apply to it, and it
// answers them all alike. Applications go to its own mailbox, so a later World never sees old ones.
#pragma once

#include <cstdint>
#include <functional>

#include "control/post_office.hpp"
#include "weightcast/options.hpp"
#include "world/seating.hpp"

namespace weightcast::world {

/// The office's other channels are free for the World.
inline constexpr std::uint32_t kLobbyChannel = 0;
/// Changes with the form of an Applicant.
inline constexpr std::uint32_t kLobbyProtocol = 1;

struct Joining {
  Applicant self;
  Seconds timeout;
  std::function<void()> on_wait = {};
  std::uint32_t protocol = kLobbyProtocol;
};

/// Returns once every seat is taken. Throws PlanError if the seats conflict, LostRankError if time
/// runs out, HookError if trainer rank 0 gave up, a Failure if the store fails, and what `on_wait`
/// throws.
[[nodiscard]] Roster join(control::PostOffice& office, const Joining& joining);

}  // namespace weightcast::world
