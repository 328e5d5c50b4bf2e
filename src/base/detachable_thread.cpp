#include "base/detachable_thread.hpp"

#include <pthread.h>

#include <csignal>
#include <utility>

namespace weightcast {

DetachableThread::DetachableThread(std::function<void()> work) {
  std::packaged_task<void()> task([work = std::move(work)]() mutable {
    sigset_t signals;
    sigemptyset(&signals);
    sigaddset(&signals, SIGPIPE);
    pthread_sigmask(SIG_BLOCK, &signals, nullptr);
    std::exchange(work, nullptr)();
  });
  finished_ = task.get_future();
  thread_ = std::thread(std::move(task));
}

DetachableThread::~DetachableThread() {
  if (finished_.wait_for(Clock::duration::zero()) == std::future_status::ready) {
    thread_.join();
  } else {
    thread_.detach();
  }
}

bool DetachableThread::finish_by(Clock::time_point deadline) const {
  if (finished_.wait_until(deadline) != std::future_status::ready) {
    return false;
  }
  finished_.get();
  return true;
}

}  // namespace weightcast
