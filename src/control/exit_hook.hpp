#pragma once

#include <functional>

namespace weightcast::control {

/// Runs an action once: when it is destroyed, or as the process exits if that comes first. It never
/// runs in a forked child, which has none of its parent's threads.
class ExitHook {
 public:
  explicit ExitHook(std::function<void()> action);
  ExitHook(const ExitHook&) = delete;
  ExitHook& operator=(const ExitHook&) = delete;
  ~ExitHook();
};

}  // namespace weightcast::control
