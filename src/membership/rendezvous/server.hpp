// Trainer rank 0's side of the rendezvous. It publishes its address in the store, and gives a rank
// to each process that connects and proves the job's secret.
#pragma once

#include <condition_variable>
#include <exception>
#include <memory>
#include <mutex>

#include "base/detachable_thread.hpp"
#include "control/tcp_router.hpp"
#include "membership/rendezvous/leader_key.hpp"
#include "membership/rendezvous/messages.hpp"
#include "membership/seating.hpp"

namespace weightcast::membership {

/// The store thread holds a reference to the server, and may outlive `close` if the store is
/// frozen.
class RendezvousServer : public std::enable_shared_from_this<RendezvousServer> {
 public:
  RendezvousServer(RendezvousOptions options, LeaderKey key, const std::string& address,
                   bool is_elastic);

  /// Returns the World's size once every seat is taken, or nothing if another rank 0 has replaced
  /// this one. Throws PlanError if the seats conflict, LostRankError if time runs out, a Failure if
  /// the store fails, and whatever `on_wait` throws.
  [[nodiscard]] std::optional<int> form();
  [[nodiscard]] std::unique_ptr<control::Channel> open_channel() { return router_.open_channel(); }
  void close();

 private:
  // On the store's thread.
  void maintain_record();
  [[nodiscard]] bool publish();
  /// Waits for the next turn, and says whether the record is still needed.
  [[nodiscard]] bool await_turn();

  // On the endpoint's thread.
  void hear(control::ConnectionId from, std::span<const std::byte> bytes);
  void hear_application(control::ConnectionId from, const Application& application);
  void note_closure(control::ConnectionId connection, const control::Closure& closure);

  // The mutex is held for these.
  [[nodiscard]] bool try_to_form();
  void seat(control::ConnectionId connection, int rank);
  void reject(control::ConnectionId connection, const Fault& fault);
  void dismiss_all(const RendezvousMessage& message);

  RendezvousOptions options_;
  bool is_elastic_;
  LeaderKey key_;
  LeaderRecord record_;

  std::mutex mutex_;
  std::condition_variable changed_;
  Applicants applicants_;  // by connection, and this process is 0
  std::set<control::ConnectionId> connections_;
  std::optional<std::string> conflict_;
  Clock::time_point last_arrival_ = Clock::now();
  std::optional<double> expired_;  // the first timeout to run out on any process
  std::exception_ptr failure_;
  bool is_published_ = false;
  bool is_replaced_ = false;
  bool is_closing_ = false;
  int size_ = 0;  // once the World has formed
  int next_rank_ = 0;

  control::TcpRouter router_;
  std::optional<DetachableThread> store_thread_;
};

}  // namespace weightcast::membership
