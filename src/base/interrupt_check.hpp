#pragma once

#include <chrono>
#include <functional>
#include <utility>

#include "base/backoff.hpp"

namespace weightcast {

/// Lets a waiting thread run the user's `on_wait`, which ends the wait by throwing.
class InterruptCheck {
 public:
  static constexpr std::chrono::milliseconds kInterval{100};

  explicit InterruptCheck(std::function<void()> on_wait = {}) : on_wait_(std::move(on_wait)) {}

  /// Cheap enough for any loop: it runs the hook at most once in each interval.
  void look() {
    if (on_wait_ && Clock::now() >= next_) {
      next_ = Clock::now() + kInterval;
      on_wait_();
    }
  }

 private:
  std::function<void()> on_wait_;
  Clock::time_point next_ = Clock::now() + kInterval;
};

}  // namespace weightcast
