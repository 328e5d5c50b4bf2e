// The rendezvous on every process but trainer rank 0. The client reads rank 0's address from the
// store, connects, and applies for its seat. In an elastic World it does so again for each new
// trainer.
#pragma once

#include <condition_variable>
#include <exception>
#include <memory>
#include <mutex>
#include <stop_token>

#include "base/detachable_thread.hpp"
#include "control/tcp_router.hpp"
#include "membership/rendezvous/leader_key.hpp"
#include "membership/rendezvous/messages.hpp"

namespace weightcast::membership {

/// Once the client has a seat, it reads the store only while rank 0 is silent. The store thread
/// holds a reference to the client, and may outlive `close` if the store is frozen.
class RendezvousClient : public std::enable_shared_from_this<RendezvousClient> {
 public:
  RendezvousClient(RendezvousOptions options, LeaderKey key);

  /// Waits for a seat, and throws as `RendezvousServer::form` does.
  [[nodiscard]] Seated join();
  /// Waits for a seat from a later trainer. It gives nothing if `stop` is requested first, or if
  /// the trainer has closed its World and taken the store along. An application stays open.
  [[nodiscard]] std::optional<Seated> rejoin(const std::stop_token& stop,
                                             const std::function<void()>& on_wait);
  [[nodiscard]] std::unique_ptr<control::Channel> open_channel();
  void close();

 private:
  /// Where this process stands with `leader_`.
  enum class State : std::uint8_t {
    searching,  ///< it will apply when it next reads the store
    applying,   ///< it waits for an answer on `connection_`
    seated,
    probing,    ///< the connection has ended, and a new one finds out whether the leader is alive
    refused,    ///< that connection failed, so the leader is dead unless its record still changes
    dismissed,  ///< the leader has gone or rejected it, so only a later one can seat it
  };

  // On the store's thread.
  void watch_store();
  /// Waits until the store should be read, and returns false if that is never again.
  [[nodiscard]] bool await_need(const Backoff& backoff);
  void judge_silence(const LeaderKey::Reading& reading);
  void consider(const LeaderKey::Reading& reading);

  // On the endpoint's thread.
  void hear(control::ConnectionId from, std::span<const std::byte> bytes);
  void note_closure(control::ConnectionId connection, const control::Closure& closure);

  // The mutex is held for these.
  [[nodiscard]] bool has_seat() const {
    return state_ == State::seated || state_ == State::probing;
  }
  [[nodiscard]] bool is_connected() const { return state_ == State::applying || has_seat(); }
  /// Whether to switch from `leader_` to the rank 0 that wrote this record.
  [[nodiscard]] bool should_follow(const LeaderRecord& record) const;
  void note_unreachable(const std::string& reason);
  /// `state` is `applying` or `probing`.
  void connect(State state, Clock::duration delay = {});
  void disconnect(control::Envelope::Kind how);
  [[nodiscard]] std::optional<Seated> take_answer();
  [[noreturn]] void give_up() const;

  RendezvousOptions options_;
  LeaderKey key_;

  std::mutex mutex_;
  std::condition_variable_any changed_;
  LeaderRecord leader_;  // of the last rank 0 to which this process applied
  State state_ = State::searching;
  control::ConnectionId connection_ = 0;
  control::ConnectionId seated_on_ = 0;  // the connection that the router knows
  // These two hold the `rewrites` count of the leader's record at that moment.
  std::optional<std::uint64_t> unreachable_since_;
  std::optional<std::uint64_t> silent_since_;
  std::optional<Redirect> redirect_;

  bool wants_seat_ = true;
  Seated seated_;
  bool has_answer_ = false;   // the caller has yet to take `seated_`
  bool has_channel_ = false;  // one has been opened with that seat
  std::exception_ptr refusal_;
  std::exception_ptr store_failure_;
  bool is_closing_ = false;

  control::TcpRouter router_;
  std::optional<DetachableThread> store_thread_;
};

}  // namespace weightcast::membership
