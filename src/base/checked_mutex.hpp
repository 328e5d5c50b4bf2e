#pragma once

#include <atomic>
#include <mutex>
#include <thread>

#include "weightcast/error.hpp"

namespace weightcast {

/// A mutex that an update holds while it runs hooks. A hook that tries to lock it again gets a
/// UsageError instead of deadlocking.
class CheckedMutex {
 public:
  explicit CheckedMutex(const char* refusal) : refusal_(refusal) {}

  void lock() {
    if (owner_ == std::this_thread::get_id()) {
      throw UsageError(refusal_);
    }
    mutex_.lock();
    owner_ = std::this_thread::get_id();
  }

  void unlock() {
    owner_ = std::thread::id();
    mutex_.unlock();
  }

 private:
  const char* refusal_;
  std::mutex mutex_;
  std::atomic<std::thread::id> owner_;
};

}  // namespace weightcast
