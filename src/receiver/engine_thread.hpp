// Passes the paused part of a staged update from the service's thread to the engine's own.
#pragma once

#include <condition_variable>
#include <functional>
#include <future>
#include <mutex>
#include <optional>

#include "weightcast/options.hpp"

namespace weightcast::receiver {

class EngineThread {
 public:
  /// The engine's thread calls this, and runs work until `attempt` ends. It returns at once unless
  /// that attempt is the present one.
  void work_for(Ticket attempt);

  // The service's thread calls the remaining methods. This one sets the attempt that the rank is
  // in, if any.
  void set_attempt(std::optional<Ticket> attempt);
  /// Whether the engine's thread has called `work_for` with the present attempt.
  [[nodiscard]] bool has_come() const;
  /// Runs `work` on the engine's thread, which must have come. Waits for it, and rethrows its
  /// exception.
  void run(const std::function<void()>& work);

 private:
  mutable std::mutex mutex_;
  std::condition_variable changed_;
  std::optional<Ticket> attempt_;
  bool has_come_ = false;
  std::packaged_task<void()> work_;
};

}  // namespace weightcast::receiver
