// Numbered channels over the connections between rank 0 and each other rank.
//
// A frame starts with the 32-bit number of its channel, and a frame with nothing else says that the
// sender has closed that channel. Channel 0 carries the rendezvous, which assigns the ranks.
#pragma once

#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <unordered_map>

#include "control/channel.hpp"
#include "control/tcp_endpoint.hpp"

namespace weightcast::control {

/// Any thread may call the methods. The router must outlive its channels.
class TcpRouter {
 public:
  /// `rendezvous` gets the frames of channel 0, and the end of every connection.
  TcpRouter(Secret secret, TcpEndpoint::Handlers rendezvous);

  [[nodiscard]] TcpEndpoint& endpoint() { return endpoint_; }
  void send_rendezvous(std::vector<ConnectionId> to, const Bytes& message);

  /// Assigns a rank to the connection. If the rank `is_initial`, its loss is also reported to
  /// channels that open later. `welcome` is given the number of the peer's first channel, and makes
  /// the first rendezvous message that the peer receives.
  void assign(int rank, ConnectionId connection, bool is_initial,
              const std::function<Bytes(std::uint32_t channel)>& welcome = {});
  /// Tells the channels that the rank of this connection, if it has one, is lost.
  void unassign(ConnectionId connection, Envelope::Kind how);
  /// Forgets all ranks and messages, and makes `next` the next channel. None may be open.
  void restart(std::uint32_t next);
  /// Makes every channel throw a Failure with this message.
  void fail(const std::string& why);
  /// Records that the store has shown rank 0 to be stopped. A stopped rank 0 cannot drop this rank.
  void note_root_stopped();

  [[nodiscard]] std::unique_ptr<Channel> open_channel();
  [[nodiscard]] bool has_open_channel() const;

 private:
  class TcpChannel;
  struct Inbox {
    std::deque<Envelope> envelopes;
    std::function<void()> wake;
  };

  /// The mutex is held for these two.
  void deliver(Inbox& inbox, Envelope envelope);
  void wake_channels() const;
  void route(ConnectionId connection, std::span<const std::byte> frame);
  void send(std::vector<ConnectionId> to, std::uint32_t channel, const Bytes& message);

  TcpEndpoint::Handlers rendezvous_;
  mutable std::mutex mutex_;
  std::unordered_map<int, ConnectionId> connections_;
  std::unordered_map<ConnectionId, int> ranks_;
  std::set<int> initial_;
  std::vector<Envelope> losses_;            // of initial ranks
  std::map<std::uint32_t, Inbox> inboxes_;  // of open channels, and of future ones
  std::uint32_t next_channel_ = 1;
  std::optional<std::string> failure_;
  Clock::time_point root_seen_stopped_;
  TcpEndpoint endpoint_;  // last, so that its thread stops first
};

}  // namespace weightcast::control
