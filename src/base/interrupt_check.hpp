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

  [[nodiscard]] bool has_hook() const { return on_wait_ != nullptr; }

  /// Runs the hook at most once in each interval, so any loop may call it.
  void run() {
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
