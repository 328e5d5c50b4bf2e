// Framed TCP connections whose two ends have proved to each other that they hold the job's secret.
//
//   client: kGreeting, nonce      server: nonce, proof      client: proof
//
// A proof signs both nonces and the listener's id. Each later frame is a 32-bit length and that
// many bytes, and an empty frame is a heartbeat. Different builds connect in this way before they
// find out that they differ, so the format must not change.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "base/backoff.hpp"
#include "control/secret.hpp"
#include "control/socket.hpp"

namespace weightcast::control {

inline constexpr std::string_view kGreeting = "weightcast";
inline constexpr std::uint32_t kMaxFrameBytes = 256U << 20U;
/// How often a listener sends a heartbeat on each connection.
inline constexpr std::chrono::seconds kTcpHeartbeat{1};
/// A connection ends once the peer's host has acknowledged nothing for about this long.
inline constexpr std::chrono::seconds kHostTimeout{300};

using ConnectionId = std::uint64_t;

/// Why a connection has ended.
struct Closure {
  std::string reason;
  bool is_unreachable = false;  ///< nothing answered, so the peer may still be alive
  bool was_accepted = false;    ///< something listens at the address
};

/// Serves all of its connections on one thread of its own. Any thread may call the methods, and
/// only `stop` waits for a peer.
class TcpEndpoint {
 public:
  /// Both run on the endpoint's thread. `on_close` runs once for each connection that `connect`
  /// began, and for each that was accepted and has proved the secret.
  struct Handlers {
    std::function<void(ConnectionId, std::span<const std::byte>)> on_frame;
    std::function<void(ConnectionId, const Closure&)> on_close;
  };

  TcpEndpoint(Secret secret, Handlers handlers);
  ~TcpEndpoint();

  /// Accepts the clients that know `listener_id`. It throws as `Socket::listen` does.
  [[nodiscard]] Address listen(const std::string& host, std::uint64_t listener_id);
  /// Ids grow in the order in which connections begin.
  [[nodiscard]] ConnectionId connect(Address address, std::uint64_t listener_id,
                                     Clock::duration delay = {});

  /// The frame waits for the handshake, and is dropped if its connection has ended.
  void send(std::vector<ConnectionId> to, const Bytes& frame);
  /// Ends the connection once its frames have left.
  void close(ConnectionId connection);
  /// Runs `work` on the endpoint's thread, after the handlers of the frames that have arrived.
  void after_batch(std::function<void()> work);
  /// Whether all frames have left, except those for a peer that has stopped reading. It asks the
  /// endpoint's thread, so do not call it from a handler or after `stop`.
  [[nodiscard]] bool flushed() const;
  /// When anything last arrived from a peer that had proved the secret.
  [[nodiscard]] Clock::time_point last_heard() const;

  /// Gives the last frames a second to leave, and closes everything. No handler runs afterwards.
  void stop();

 private:
  class Loop;
  std::unique_ptr<Loop> loop_;
};

}  // namespace weightcast::control
