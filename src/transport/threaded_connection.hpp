// What the NCCL and UCX connections share. Their libraries' calls may block, so threads of the
// connection make them, and `post` and `poll` only exchange rounds and counts with those threads.
#pragma once

#include <chrono>
#include <condition_variable>
#include <exception>
#include <functional>
#include <list>
#include <memory>
#include <mutex>
#include <string_view>

#include "base/detachable_thread.hpp"
#include "transport/transport.hpp"

namespace weightcast::transport {

/// The state that a connection shares with its threads. The mutex is never held in a call to CUDA,
/// NCCL or UCX.
struct Handoff {
  struct Closing {
    bool is_orderly = false;
    std::shared_ptr<void> lent = nullptr;  ///< as given to `Connection::abort`
  };

  std::mutex mutex;
  std::condition_variable on_post_or_close;
  std::condition_variable on_close;

  // Written by the connection.
  std::list<Round> posted;
  bool is_closing = false;
  Closing closing;

  // Written by the threads.
  bool is_established = false;
  std::size_t completed = 0;
  std::exception_ptr failure;

  /// Runs `work`, and returns whether it succeeded. Any exception is stored for the next `poll`.
  bool attempt(const std::function<void()>& work);

  /// Waits until the connection closes. A thread calls this before it tears anything down, even
  /// after a failure. Otherwise peers would fail as well, and might be the first to be blamed.
  [[nodiscard]] Closing await_closing();
};

/// A subclass implements `poll` and `established`, and calls `close` in its destructor.
class ThreadedConnection : public Connection {
 public:
  ThreadedConnection(const ThreadedConnection&) = delete;
  ThreadedConnection& operator=(const ThreadedConnection&) = delete;

  void post(Round round) override;
  void abort(std::shared_ptr<void> lent) noexcept final;

 protected:
  /// Runs `body` on a new thread, which may outlive the connection. `close` waits for that thread
  /// for up to `teardown_limit`, and the teardown then goes on in the background.
  ThreadedConnection(std::string_view library, std::chrono::seconds teardown_limit,
                     std::function<void(Handoff&)> body);

  [[nodiscard]] Handoff& handoff() const { return *handoff_; }
  /// Only the first call has any effect.
  void close(Handoff::Closing closing) noexcept;

 private:
  std::string_view library_;
  std::chrono::seconds teardown_limit_;
  std::shared_ptr<Handoff> handoff_ = std::make_shared<Handoff>();
  DetachableThread thread_;
};

}  // namespace weightcast::transport
