// The messages of the rendezvous, in which a process applies for a seat and is given a rank in the
// World.
#pragma once

#include <chrono>
#include <functional>
#include <string>
#include <variant>

#include "base/build_id.hpp"
#include "control/secret.hpp"
#include "membership/messages.hpp"

namespace weightcast::membership {

/// Different builds exchange this and `Rejected` to find out that they differ, so neither may
/// change.
struct Application {
  BuildId build = 0;
  Bytes member = {};
  /// The sender has lost the connection on which it was seated, and asks whether rank 0 is alive.
  bool is_probe = false;
};

struct Seated {
  int rank = 0;
  int size = 0;  ///< how many ranks formed the World
  bool is_elastic = false;
  std::uint32_t channel = 1;
};

/// This rank 0 has no seat for the process, or is closing. A later one may have a seat.
struct Redirect {
  std::string reason = {};  ///< for the error, if no later rank 0 comes
};

using RendezvousMessage = std::variant<Application, Rejected, Seated, Redirect, JoinAbort>;

auto fields(Is<Application> auto& it) { return std::tie(it.build, it.member, it.is_probe); }
auto fields(Is<Seated> auto& it) { return std::tie(it.rank, it.size, it.is_elastic, it.channel); }
auto fields(Is<Redirect> auto& it) { return std::tie(it.reason); }

/// How long to wait for an answer. It is also how long processes that start together have to
/// arrive, so that all are told of the same conflict.
inline constexpr std::chrono::seconds kGrace{1};

/// How one process takes part.
struct RendezvousOptions {
  Member self;
  control::Secret secret;
  Seconds timeout;
  std::function<void()> on_wait = {};
  BuildId build = build_id();  ///< tests give another
};

}  // namespace weightcast::membership
