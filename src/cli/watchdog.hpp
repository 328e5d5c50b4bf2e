#pragma once

#include <condition_variable>
#include <functional>
#include <mutex>
#include <stop_token>
#include <thread>
#include <utility>

#include "weightcast/options.hpp"

namespace weightcast::cli {

/// A deadline for a call that has none. It runs `bark` on a thread of its own, unless it is
/// destroyed within `patience`.
class Watchdog {
 public:
  Watchdog(Seconds patience, std::function<void()> bark)
      : thread_([patience, bark = std::move(bark)](const std::stop_token& stop) {
          std::mutex mutex;
          std::unique_lock lock(mutex);
          std::condition_variable_any stopped;
          if (!stopped.wait_for(lock, stop, patience, [&] { return stop.stop_requested(); })) {
            bark();
          }
        }) {}

 private:
  std::jthread thread_;
};

}  // namespace weightcast::cli
