// A rank's side of joining a job, which is the same for initial and late ranks, over MPI or a
// store. `membership/messages.hpp` lists the messages.
#pragma once

#include <functional>
#include <optional>

#include "membership/rendezvous/backend.hpp"
#include "runtime/progress_thread.hpp"

namespace weightcast::runtime {

/// What a rank says of itself. Whatever these throw goes to rank 0, and comes back as the answer.
struct SelfDescription {
  /// Gives a trainer rank's packed manifest.
  std::function<std::optional<Bytes>()> offer;
  /// Completes the member, and gives a rollout rank's packed manifest.
  std::function<std::optional<Bytes>(const membership::JobConfig&, membership::Member&)> describe;
};

/// The configuration of a join service that needs every rank that formed the World.
[[nodiscard]] membership::JoinService::Config require_all(const World::Backend& world);

/// The initial ranks all return, or all throw. A rank whose seat another process has taken gets a
/// DroppedError.
membership::Accepted join(ProgressThread& progress, const World::Backend& world,
                          const Options& options, const SelfDescription& self);

}  // namespace weightcast::runtime
