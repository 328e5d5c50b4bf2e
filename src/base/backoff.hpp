// Waiting for what can only be polled.
#pragma once

#include <algorithm>
#include <chrono>
#include <thread>

namespace weightcast {

using Clock = std::chrono::steady_clock;

[[nodiscard]] inline Clock::time_point deadline_in(std::chrono::duration<double> wait) {
  return Clock::now() + std::chrono::duration_cast<Clock::duration>(wait);
}

/// Paces a polling loop. It naps for a fraction of the time that it has been idle, so a wait ends
/// barely later than it could, and a long wait costs no core.
class Backoff {
 public:
  explicit Backoff(Clock::duration longest_nap = std::chrono::milliseconds(1), int divisor = 8)
      : longest_nap_(longest_nap), divisor_(divisor) {}

  /// Call when the loop has made progress.
  void reset() { idle_since_ = Clock::now(); }

  void pause() const {
    pause([](Clock::duration nap) { std::this_thread::sleep_for(nap); });
  }

  /// For a loop that can also be woken: `sleep(nap)` may return early.
  void pause(const auto& sleep) const {
    const Clock::duration nap = std::min((Clock::now() - idle_since_) / divisor_, longest_nap_);
    if (nap < kShortestNap) {
      std::this_thread::yield();
    } else {
      sleep(nap);
    }
  }

 private:
  static constexpr std::chrono::microseconds kShortestNap{20};

  Clock::duration longest_nap_;
  int divisor_;
  Clock::time_point idle_since_ = Clock::now();
};

}  // namespace weightcast
