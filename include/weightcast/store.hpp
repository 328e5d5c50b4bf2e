// Launching without `mpirun`: processes meet at a `c10d::Store`, and none needs a global rank.
#pragma once

#include <c10/core/Device.h>

#include <chrono>
#include <cstdint>
#include <functional>
#include <string>
#include <torch/csrc/distributed/c10d/Store.hpp>

#include "weightcast/options.hpp"
#include "weightcast/world.hpp"

namespace c10d {
class Backend;
}  // namespace c10d

namespace weightcast {

using Store = c10::intrusive_ptr<c10d::Store>;

/// One of the trainer's `size` ranks. They wait for that many `engines`.
struct TrainerSeat {
  int rank = 0;
  int size = 1;
  int engines = 1;
};

/// One of the `size` ranks of an engine. Each engine has a number of its own, in any order.
struct EngineSeat {
  int engine = 0;
  int rank = 0;
  int size = 1;
};

/// Makes one rank of a new torch.distributed backend. It may wait for the other ranks, and runs on
/// a thread of the library's.
using BackendFactory = std::function<c10::intrusive_ptr<c10d::Backend>(const Store& store, int rank,
                                                                       int size, Seconds timeout)>;

struct StoreOptions {
  /// Keeps this World's keys apart from others in the same store.
  std::string name = "weightcast";
  /// Where this rank listens for the others. By default it is this host's address on the route to a
  /// TCPStore, and loopback for any other store.
  std::string address = {};
  /// Trainer rank 0 decides this for all. Engines may then join at any time, and they outlive the
  /// trainer: until it calls `leave()`, they wait for another with this `name`, which is this job's
  /// alone.
  ///
  /// The newest trainer rank 0 owns the name, and an older one's updates fail. A late engine that
  /// cannot take the model, or fails before its first commit, is dropped without failing the
  /// update. A World that joined late serves only one Broadcaster.
  bool elastic = false;
  /// Takes the place of the built-in TCP transport, with the device on which that backend wants its
  /// tensors.
  BackendFactory backend = {};
  c10::Device backend_device = c10::kCPU;

  Seconds join_timeout = std::chrono::minutes(30);
  std::function<void()> on_wait = {};  ///< as in Options

  /// Only processes with the same secret can join. By default it is WEIGHTCAST_SECRET, or else that
  /// in `~/.weightcast/secret`, which is made on first use.
  ///
  /// A secret is at most 4,096 bytes of UTF-8. Make it random, because anyone who reads the store
  /// can test guesses.
  std::string secret = {};
};

/// Both functions return once every seat is taken. The trainer's ranks come first in the World,
/// then each engine's, by its number.
///
/// An engine that joins an elastic World late gets ranks that have never been used, and returns at
/// once. When the trainer restarts, all ranks are numbered afresh.
[[nodiscard]] World join_trainer(const Store& store, const TrainerSeat& seat,
                                 const StoreOptions& options = {});
[[nodiscard]] World join_engine(const Store& store, const EngineSeat& seat,
                                const StoreOptions& options = {});

struct HostedStore {
  Store store;
  std::uint16_t port = 0;
};

/// Starts a TCPStore that listens on `address` alone; torch's own would listen on all of them. With
/// port 0, the system picks one.
[[nodiscard]] HostedStore host_store(const std::string& address = "127.0.0.1",
                                     std::uint16_t port = 0);

/// Connects to a TCPStore, and waits for at most `options.join_timeout` for it to start.
[[nodiscard]] Store connect_store(const std::string& address, std::uint16_t port,
                                  const StoreOptions& options = {});

}  // namespace weightcast
