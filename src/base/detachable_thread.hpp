#pragma once

#include <functional>
#include <future>
#include <thread>

#include "base/backoff.hpp"

namespace weightcast {

/// A thread for calls that nothing can interrupt, as c10d's are once a peer has frozen. If it has
/// not finished when it is destroyed, it is left running, so the work must own all that it uses.
///
/// It blocks SIGPIPE, as do the threads that it starts, because c10d writes to closed sockets.
class DetachableThread {
 public:
  explicit DetachableThread(std::function<void()> work);
  DetachableThread(const DetachableThread&) = delete;
  DetachableThread& operator=(const DetachableThread&) = delete;
  ~DetachableThread();

  /// Waits until `deadline`, and returns whether the work has ended and released its captures.
  /// Rethrows any exception from the work.
  bool finish_by(Clock::time_point deadline) const;

 private:
  std::shared_future<void> finished_;
  std::thread thread_;
};

}  // namespace weightcast
