// The transport for host memory in a World that was made over a store.
//
// Two ranks share one socket, which the lower rank opens when they first have a transfer. Each end
// begins by sending a token that only a holder of the job's secret can make.
#pragma once

#include <deque>
#include <map>
#include <memory>

#include "base/backoff.hpp"
#include "control/secret.hpp"
#include "control/socket.hpp"
#include "transport/transport.hpp"

namespace weightcast::transport {

/// Where a rank's peers reach it, for all of a World's connections. One thread calls at a time.
class TcpListener {
 public:
  /// Throws UsageError unless it can listen on that address of this host.
  TcpListener(const std::string& host, control::Secret secret);

  [[nodiscard]] control::Address address() const { return listener_.local_address(); }
  [[nodiscard]] Bytes make_token(std::uint64_t connection, int from, int to) const;

  /// Accepts sockets and reads their tokens. It closes those whose tokens are not genuine.
  void poll();
  /// Gives the socket that brought this token, if one has.
  [[nodiscard]] std::optional<control::Socket> take(const Bytes& token);
  /// Closes the sockets that were meant for any other connection.
  void keep_only(std::uint64_t connection);

 private:
  struct Unproven {
    control::Socket socket;
    Bytes token = {};
    Clock::time_point since = Clock::now();
  };

  /// Returns false while the socket has yet to send a whole token.
  bool settle(Unproven& unproven);

  control::Socket listener_;
  control::Secret secret_;
  std::deque<Unproven> unproven_;
  std::map<Bytes, control::Socket> proven_;
};

/// Connects the ranks in `addresses`, this one among them, which keep their numbers.
[[nodiscard]] std::unique_ptr<Connector> tcp_connector(std::shared_ptr<TcpListener> listener,
                                                       std::map<int, control::Address> addresses,
                                                       int rank);

}  // namespace weightcast::transport
