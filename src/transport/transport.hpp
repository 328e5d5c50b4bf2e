// Moves byte buffers between ranks, a round at a time. Knows nothing of tensors.
#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <span>
#include <vector>

#include "base/bytes.hpp"
#include "device/device.hpp"

namespace weightcast::transport {

/// A point in a GPU stream. Fences let the transport's stream and the caller's wait for each other
/// without involving the host. The transport uses them from a thread of its own.
class Fence {
 public:
  virtual ~Fence() = default;

  /// Moves the fence behind all that is now on the calling thread's current stream.
  virtual void signal() = 0;
  /// Makes later work on that stream wait for the fence, where it is now.
  virtual void wait() = 0;
  /// How many times the transport has moved the fence behind a round.
  [[nodiscard]] virtual std::uint64_t rounds() const = 0;
};

struct Transfer {
  enum class Kind : std::uint8_t { send, receive, broadcast };

  Kind kind;
  int peer;                    ///< never this rank, except as the root of a broadcast
  std::span<std::byte> bytes;  ///< at most 1 GiB, and equally long at both ends. Skipped if empty

  // These are from `Connector::make_fence`, and are lent with the buffer.
  Fence* after = nullptr;  ///< the round waits for it, so the buffer may still be in use at `post`
  /// The transport moves it behind the round, once that is on its stream. Work that waits for it
  /// also runs if the round fails or is aborted.
  Fence* signals = nullptr;

  /// The bytes of this send stay as they are until the peer has received them, which may be after
  /// the round has completed. The transport then need not copy them.
  bool stays_unchanged = false;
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
///   later round may send what an earlier one receives: the transport orders the two. A
///   transport that has fences runs whole rounds in order, and they order any further use.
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

  /// Sleeps until the next `poll` would have work, and for at most `limit`. Returns false at once
  /// if the transport cannot tell when that is.
  [[nodiscard]] virtual bool await_work(std::chrono::microseconds /*limit*/) { return false; }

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
  /// Whether a buffer may be any host memory, such as a tensor's own. The transport then touches it
  /// only inside `poll`, unless it `stays_unchanged`, and needs nothing kept after an abort.
  [[nodiscard]] virtual bool takes_any_buffer() const { return false; }
  /// Null unless rounds run on a GPU stream.
  [[nodiscard]] virtual std::unique_ptr<Fence> make_fence() { return nullptr; }

  /// One rank makes a unique id, good for one connection, and all pass it to `connect`. A rank
  /// may miss an id, but the rank that makes the next id must have seen the last.
  [[nodiscard]] virtual Bytes make_unique_id() = 0;
  [[nodiscard]] virtual std::unique_ptr<Connection> connect(const Bytes& unique_id) = 0;

  /// For a transport whose addresses are new for each connection. Before `connect`, every rank
  /// makes its own, and is then given those of all ranks.
  [[nodiscard]] virtual Bytes make_address() { return {}; }
  virtual void learn_addresses(const std::map<int, Bytes>& /*addresses*/) {}

  /// Registers memory with the network for as long as the result lives, which must end before the
  /// memory is freed. Some releases of UCX crash when a send of other memory is aborted.
  [[nodiscard]] virtual std::shared_ptr<void> register_memory(std::span<std::byte> /*memory*/) {
    return nullptr;
  }
};

}  // namespace weightcast::transport
