// Polling waits with deadlines, for local conditions and GPU events.
#pragma once

#include <functional>
#include <utility>

#include "base/interrupt_check.hpp"
#include "base/text.hpp"
#include "device/device.hpp"
#include "weightcast/error.hpp"
#include "weightcast/options.hpp"

namespace weightcast {

/// Returns once the condition holds, or throws at the deadline that its creator chose.
using Wait = std::function<void(const std::function<bool()>& condition)>;

/// A wait for a condition that no other rank affects. At the deadline it throws a LostRankError
/// whose message ends in `for_what`.
[[nodiscard]] inline Wait wait_with_timeout(int rank, Seconds timeout, const char* for_what,
                                            std::function<void()> on_wait = {}) {
  return [=, on_wait = std::move(on_wait)](const std::function<bool()>& condition) {
    const Clock::time_point deadline = deadline_in(timeout);
    InterruptCheck interrupts(on_wait);
    for (const Backoff backoff; !condition(); backoff.pause()) {
      interrupts.run();
      if (Clock::now() >= deadline) {
        throw LostRankError(rank,
                            text("rank ", rank, " waited ", timeout.count(), " s ", for_what));
      }
    }
  };
}

[[nodiscard]] inline device::Await for_events(Wait wait) {
  return [wait = std::move(wait)](device::Event& event) { wait([&] { return event.done(); }); };
}

}  // namespace weightcast
