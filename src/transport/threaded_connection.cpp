#include "transport/threaded_connection.hpp"

#include <utility>

#include "base/log.hpp"
#include "base/text.hpp"
#include "transport/common.hpp"

namespace weightcast::transport {

bool Handoff::attempt(const std::function<void()>& work) {
  try {
    work();
    return true;
  } catch (const std::exception&) {
    const std::scoped_lock lock(mutex);
    failure = std::current_exception();
    return false;
  }
}

Handoff::Closing Handoff::await_closing() {
  std::unique_lock lock(mutex);
  on_close.wait(lock, [&] { return is_closing; });
  return std::move(closing);
}

ThreadedConnection::ThreadedConnection(std::string_view library,
                                       std::chrono::seconds teardown_limit,
                                       std::function<void(Handoff&)> body)
    : library_(library),
      teardown_limit_(teardown_limit),
      thread_([body = std::move(body), handoff = handoff_] { body(*handoff); }) {}

void ThreadedConnection::post(Round round) {
  round = admit(std::move(round));
  const std::scoped_lock lock(handoff_->mutex);
  handoff_->posted.push_back(std::move(round));
  handoff_->on_post_or_close.notify_one();
}

void ThreadedConnection::abort(std::shared_ptr<void> lent) noexcept {
  close({.is_orderly = false, .lent = std::move(lent)});
}

void ThreadedConnection::close(Handoff::Closing closing) noexcept {
  std::unique_lock lock(handoff_->mutex);
  if (std::exchange(handoff_->is_closing, true)) {
    return;
  }
  handoff_->closing = std::move(closing);
  handoff_->on_post_or_close.notify_one();
  handoff_->on_close.notify_one();
  lock.unlock();
  if (!thread_.finish_by(Clock::now() + teardown_limit_)) {
    log::warn(text(library_, " is slow to shut down, and is left to finish in the background"));
  }
}

}  // namespace weightcast::transport
