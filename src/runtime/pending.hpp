#pragma once

#include <atomic>
#include <condition_variable>
#include <exception>
#include <mutex>
#include <thread>

#include "weightcast/broadcaster.hpp"

namespace weightcast {

/// What a PendingUpdate shares with the thread of its update.
struct PendingUpdate::State {
  ~State();

  void free_source();
  /// The thread calls this last, since the callback may destroy the state.
  void finish();

  // The thread writes one of these before it finishes.
  Report report;
  std::exception_ptr failure;

  std::mutex mutex;
  std::condition_variable changed;
  std::atomic<bool> is_source_free = false;
  std::atomic<bool> is_done = false;
  std::atomic<bool> was_asked = false;
  std::function<void()> on_done;
  std::thread thread;
};

}  // namespace weightcast
