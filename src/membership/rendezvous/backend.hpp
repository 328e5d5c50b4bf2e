// The interface behind a World. MPI and stores each implement it.
#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <stop_token>

#include "control/channel.hpp"
#include "membership/view.hpp"
#include "transport/transport.hpp"
#include "weightcast/world.hpp"

namespace weightcast {

class World::Backend {
 public:
  virtual ~Backend() = default;

  [[nodiscard]] virtual int rank() const = 0;
  [[nodiscard]] virtual int size() const = 0;
  /// What the World knows of this rank.
  [[nodiscard]] virtual membership::Member self() const = 0;

  /// Each rank's n-th channel reaches the others' n-th, and hears nothing from any other.
  [[nodiscard]] virtual std::unique_ptr<control::Channel> open_channel() = 0;
  /// Whether a channel connects each rank to rank 0 alone, which must therefore coordinate.
  [[nodiscard]] virtual bool is_star() const { return false; }

  /// The transport for host memory. Making a connector costs little, and involves no other rank.
  [[nodiscard]] virtual std::unique_ptr<transport::Connector> host_connector(
      const membership::View& view) = 0;
  [[nodiscard]] virtual Transport host_transport() const = 0;

  /// Whether engines may come at any time, and outlive the trainer.
  [[nodiscard]] virtual bool is_elastic() const { return false; }
  /// For an engine's rank in an elastic World, with no channel open. It waits for the next trainer,
  /// and then has a new rank. It returns false if `stop` is requested first, or no trainer can
  /// come.
  [[nodiscard]] virtual bool rejoin(const std::stop_token& /*stop*/,
                                    const std::function<void()>& /*on_wait*/) {
    return false;
  }

  std::atomic<bool> has_broadcaster = false;
};

}  // namespace weightcast
