#include "runtime/pending.hpp"

#include <algorithm>
#include <cmath>
#include <utility>

#include "base/log.hpp"
#include "base/text.hpp"
#include "weightcast/error.hpp"

namespace weightcast {

PendingUpdate::State::~State() {
  if (thread.get_id() == std::this_thread::get_id()) {
    thread.detach();
  } else if (thread.joinable()) {
    thread.join();
  }
  try {
    if (failure && !was_asked) {
      std::rethrow_exception(failure);
    }
  } catch (const std::exception& error) {
    log::warn(text("an update failed, and nobody asked for its result(): ", error.what()));
  }
}

void PendingUpdate::State::free_source() {
  const std::scoped_lock lock(mutex);
  is_source_free = true;
  changed.notify_all();
}

void PendingUpdate::State::finish() {
  std::unique_lock lock(mutex);
  is_source_free = true;
  is_done = true;
  changed.notify_all();
  const std::function<void()> callback = std::exchange(on_done, nullptr);
  lock.unlock();
  try {
    if (callback) {
      callback();
    }
  } catch (const std::exception& error) {
    log::warn(text("the callback of when_done() failed: ", error.what()));
  }
}

PendingUpdate::PendingUpdate(std::unique_ptr<State> state) : state_(std::move(state)) {}
PendingUpdate::PendingUpdate(PendingUpdate&&) noexcept = default;
PendingUpdate& PendingUpdate::operator=(PendingUpdate&&) noexcept = default;
PendingUpdate::~PendingUpdate() = default;

void PendingUpdate::wait_source_free() const {
  std::unique_lock lock(state_->mutex);
  state_->changed.wait(lock, [&] { return source_free(); });
}

bool PendingUpdate::wait_source_free(Seconds timeout) const {
  if (std::isnan(timeout.count())) {
    throw UsageError("the timeout of wait_source_free() is NaN; give a number of seconds");
  }
  const Seconds bounded = std::min<Seconds>(timeout, std::chrono::years(1));  // or it may overflow
  std::unique_lock lock(state_->mutex);
  return state_->changed.wait_for(lock, bounded, [&] { return source_free(); });
}

Report PendingUpdate::result() const {
  std::unique_lock lock(state_->mutex);
  state_->changed.wait(lock, [&] { return done(); });
  state_->was_asked = true;
  if (state_->failure) {
    std::rethrow_exception(state_->failure);
  }
  return state_->report;
}

bool PendingUpdate::source_free() const { return state_->is_source_free; }
bool PendingUpdate::done() const { return state_->is_done; }

void PendingUpdate::when_done(std::function<void()> callback) {
  std::unique_lock lock(state_->mutex);
  const bool is_done = done();
  if (!is_done) {
    state_->on_done.swap(callback);
  }
  lock.unlock();
  if (is_done && callback) {
    callback();
  }
}

}  // namespace weightcast
