// Carries small messages between ranks.
#pragma once

#include <optional>

#include "base/bytes.hpp"

namespace weightcast::control {

struct Envelope {
  int from;
  Bytes bytes;
  /// In place of a message, and after that rank's last: it is known to have died or been replaced.
  bool is_peer_down = false;
};

/// Messages from one rank to another, or to itself, arrive in order. No call waits for a peer, and
/// one thread calls at a time. Errors are Failures, and the death of a peer is not one.
class Channel {
 public:
  virtual ~Channel() = default;

  virtual void send(int to, Bytes bytes) = 0;
  /// The next message, if one is here. Also advances what was sent.
  [[nodiscard]] virtual std::optional<Envelope> receive() = 0;
  /// Whether everything sent has left this process.
  [[nodiscard]] virtual bool flushed() = 0;
  /// Nothing more will be sent to that rank, which may be frozen. What has been still goes, but
  /// nobody waits for that.
  virtual void write_off(int /*rank*/) {}
  /// Whether all messages pass through one place, which may go when rank 0 does. Then other ranks
  /// gain nothing by passing on what rank 0 says, and may be too late to.
  [[nodiscard]] virtual bool has_hub() const { return false; }
};

}  // namespace weightcast::control
