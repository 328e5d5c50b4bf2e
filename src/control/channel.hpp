// Carries control messages between the ranks of a World.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <span>

#include "base/backoff.hpp"
#include "base/bytes.hpp"

namespace weightcast::control {

struct Envelope {
  /// Either event follows the last message from that rank.
  enum class Kind : std::uint8_t {
    message,
    peer_down,     ///< the rank has died, closed its channel or been replaced
    disconnected,  ///< the rank is alive, but the connection to it is lost for good
  };

  int from = 0;
  Bytes bytes = {};
  Kind kind = Kind::message;
};

/// When this rank last knew that rank 0 had not dropped it.
struct Contact {
  Clock::time_point heard;         ///< from rank 0 itself
  Clock::time_point seen_stopped;  ///< from the store, which showed that rank 0 was not running
};

/// Messages from one rank to another arrive in order. No call waits for a peer, and one thread
/// calls at a time. Errors are Failures, and the death of a peer is not an error.
class Channel {
 public:
  virtual ~Channel() = default;

  virtual void send(std::span<const int> to, const Bytes& bytes) = 0;
  /// Returns the next message or event, if there is one. It also advances what was sent.
  [[nodiscard]] virtual std::optional<Envelope> receive() = 0;
  /// Whether everything sent has left this process.
  [[nodiscard]] virtual bool flushed() = 0;
  /// Makes `flushed` ignore a rank that has been evicted, and may be frozen.
  virtual void stop_awaiting(int /*rank*/) {}

  /// Has `wake` called, on any thread, whenever there is something to receive. A channel that
  /// returns false must be polled instead, and only while the program is inside the library.
  virtual bool notify(const std::function<void()>& /*wake*/) { return false; }
  /// Nothing if the channel has no heartbeats of its own, or rank 0 is known to be down.
  [[nodiscard]] virtual std::optional<Contact> last_contact() const { return std::nullopt; }
};

}  // namespace weightcast::control
