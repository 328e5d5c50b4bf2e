// Carries small messages between ranks.
#pragma once

#include <optional>

#include "base/bytes.hpp"

namespace weightcast::control {

struct Envelope {
  int from;
  Bytes bytes;
};

/// Messages from one rank to another, or to itself, arrive in order. No call waits for a peer, and
/// one thread calls at a time. Errors are Failures.
class Channel {
 public:
  virtual ~Channel() = default;

  virtual void send(int to, Bytes bytes) = 0;
  /// The next message, if one is here. Also advances what was sent.
  [[nodiscard]] virtual std::optional<Envelope> receive() = 0;
  /// Whether everything sent has left this process.
  [[nodiscard]] virtual bool flushed() = 0;
  /// Whether all messages pass through one place, which may go when rank 0 does. Then other ranks
  /// gain nothing by passing on what rank 0 says, and may be too late to.
  [[nodiscard]] virtual bool has_hub() const { return false; }
};

}  // namespace weightcast::control
