// Every other process's side of the rendezvous. It reads trainer rank 0's address from the store,
// connects, and applies for its seat. In an elastic World it does so again for each new trainer.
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

/// Once it is seated, it reads the store only while rank 0 is silent. Its thread for the store
/// shares it, and may outlive `close` if the store is frozen.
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
  // On the store's thread.
  void watch_store();
  /// Waits until the store should be read, and returns false if that is never again.
  [[nodiscard]] bool await_need(const Backoff& backoff);
  void consider(const LeaderKey::Reading& reading);

  // On the endpoint's thread.
  void hear(control::ConnectionId from, std::span<const std::byte> bytes);
  void note_closure(control::ConnectionId connection, const control::Closure& closure);

  // The mutex is held for these.
  void apply(bool is_probe, Clock::duration delay = {});
  void disconnect(control::Envelope::Kind how);
  [[nodiscard]] std::optional<Seated> take_answer();
  [[noreturn]] void give_up() const;

  RendezvousOptions options_;
  LeaderKey key_;

  std::mutex mutex_;
  std::condition_variable_any changed_;
  LeaderRecord leader_;  // the last that this process applied to
  std::optional<control::ConnectionId> connection_;
  std::optional<control::ConnectionId> seated_on_;  // which differs from that during a probe
  bool has_answered_ = false;                       // that leader has, so it is not asked again
  std::optional<std::uint64_t> unreachable_since_;  // as that leader counts its rewrites
  std::optional<Redirect> redirect_;

  bool wants_seat_ = true;
  std::optional<Seated> answer_;
  std::exception_ptr refusal_;
  std::exception_ptr store_failure_;
  Seated seated_;
  bool has_channel_ = false;
  bool is_closing_ = false;

  control::TcpRouter router_;
  std::optional<DetachableThread> store_thread_;
};

}  // namespace weightcast::membership
