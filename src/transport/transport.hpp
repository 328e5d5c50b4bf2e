// Moves byte buffers between ranks, a round at a time. Knows nothing of tensors.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "base/bytes.hpp"
#include "device/device.hpp"

namespace weightcast::transport {

struct Transfer {
  enum class Kind : std::uint8_t { send, receive, broadcast };

  Kind kind;
  int peer;                    ///< never this rank, except as the root of a broadcast
  std::span<std::byte> bytes;  ///< at most 1 GiB, and equally long at both ends. Skipped if empty
};

/// Transfers that may wait for one another.
using Round = std::vector<Transfer>;

/// NCCL splits a much larger group into several kernels, and ranks that split differently hang.
inline constexpr std::size_t kMaxTransfersPerRound = 256;

/// The contract, for every implementation:
/// - All ranks post their rounds in one global order, and both ends of a transfer are in the same
///   round. A rank leaves out the rounds in which it has no part. Every rank has a broadcast.
/// - Transfers between two ranks match in the order posted, as do broadcasts. A send may
///   wait for its receive, and a small one may also complete before it.
/// - A buffer is lent from `post` until its round completes. Meanwhile its one other use is that a
///   later round may send what an earlier one receives: the transport orders the two.
/// - `post` and `poll` wait for no peer and make no CUDA call, since their thread also sends the
///   heartbeats. Work need not advance between polls.
/// - One thread calls at a time, though not always the same one.
/// - After a Failure is thrown, the only call left is `abort`.
class Connection {
 public:
  /// Shuts an idle connection down in good order, in bounded time even if peers are gone.
  virtual ~Connection() = default;

  /// Rounds may be posted before the connection is established. An empty round is allowed.
  virtual void post(Round round) = 0;

  /// Returns how many more rounds have completed. They complete in the order posted.
  [[nodiscard]] virtual std::size_t poll() = 0;

  /// Whether `poll` has finished connecting.
  [[nodiscard]] virtual bool established() const = 0;

  /// Gives up on everything in flight. `lent` owns the buffers, and is kept for as long as a peer
  /// or a kernel could touch them, which may be for ever.
  virtual void abort(std::shared_ptr<void> lent) noexcept = 0;
};

/// Makes connections among all ranks: one at the start, and another after each abort.
class Connector {
 public:
  virtual ~Connector() = default;

  [[nodiscard]] virtual device::Memory memory() const = 0;

  /// One rank makes a unique id, good for one connection, and all pass it to `connect`. A rank
  /// may miss an id, but the rank that makes the next id must have seen the last.
  [[nodiscard]] virtual Bytes make_unique_id() = 0;
  [[nodiscard]] virtual std::unique_ptr<Connection> connect(const Bytes& unique_id) = 0;
};

}  // namespace weightcast::transport
