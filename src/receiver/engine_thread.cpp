#include "receiver/engine_thread.hpp"

#include <utility>

namespace weightcast::receiver {

void EngineThread::work_for(Ticket attempt) {
  std::unique_lock lock(mutex_);
  while (attempt_ == attempt) {
    has_come_ = true;
    if (work_.valid()) {
      std::packaged_task<void()> work = std::exchange(work_, {});
      lock.unlock();
      work();
      lock.lock();
    } else {
      changed_.wait(lock);
    }
  }
}

void EngineThread::set_attempt(std::optional<Ticket> attempt) {
  const std::scoped_lock lock(mutex_);
  if (std::exchange(attempt_, attempt) != attempt) {
    has_come_ = false;
    changed_.notify_all();
  }
}

bool EngineThread::has_come() const {
  const std::scoped_lock lock(mutex_);
  return has_come_;
}

void EngineThread::run(const std::function<void()>& work) {
  std::unique_lock lock(mutex_);
  work_ = std::packaged_task<void()>(work);
  std::future<void> done = work_.get_future();
  changed_.notify_all();
  lock.unlock();
  done.get();
}

}  // namespace weightcast::receiver
