#pragma once

#include <chrono>

#include "base/backoff.hpp"

namespace weightcast::test {

/// Polls until the condition holds, and returns false if it has not within 20 seconds.
[[nodiscard]] bool eventually(auto condition) {
  const auto deadline = Clock::now() + std::chrono::seconds(20);
  const Backoff backoff;
  while (!condition()) {
    if (Clock::now() > deadline) {
      return false;
    }
    backoff.pause();
  }
  return true;
}

}  // namespace weightcast::test
