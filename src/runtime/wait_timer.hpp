#pragma once

#include <optional>
#include <utility>

#include "base/backoff.hpp"

namespace weightcast::runtime {

/// Adds up the time that a rank spends waiting.
class WaitTimer {
 public:
  /// Starts or stops the timer. Repeating a call has no effect.
  void set_waiting(bool is_waiting) {
    if (is_waiting && !since_) {
      since_ = Clock::now();
    } else if (!is_waiting && since_) {
      finished_ += Clock::now() - *std::exchange(since_, std::nullopt);
    }
  }

  /// The total includes a wait that is still going on.
  [[nodiscard]] Clock::duration total() const {
    return since_ ? finished_ + (Clock::now() - *since_) : finished_;
  }

 private:
  std::optional<Clock::time_point> since_;
  Clock::duration finished_{};
};

}  // namespace weightcast::runtime
