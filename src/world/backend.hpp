// What a way of launching has to provide.
#pragma once

#include <atomic>
#include <memory>
#include <optional>
#include <string>

#include "control/channel.hpp"
#include "transport/transport.hpp"
#include "weightcast/options.hpp"
#include "weightcast/world.hpp"

namespace weightcast {

class World::Backend {
 public:
  virtual ~Backend() = default;

  [[nodiscard]] virtual int rank() const = 0;
  [[nodiscard]] virtual int size() const = 0;
  [[nodiscard]] virtual std::string host() const = 0;
  /// The engine that this rank joined as a part of, if it said.
  [[nodiscard]] virtual std::optional<int> engine() const { return std::nullopt; }

  /// Each rank's n-th channel reaches the others' n-th, and hears nothing from any other.
  [[nodiscard]] virtual std::unique_ptr<control::Channel> open_channel() = 0;
  /// The transport for ranks without GPUs of their own.
  [[nodiscard]] virtual std::unique_ptr<transport::Connector> host_connector() = 0;
  [[nodiscard]] virtual Transport host_transport() const = 0;

  std::atomic<bool> has_broadcaster = false;
};

}  // namespace weightcast
