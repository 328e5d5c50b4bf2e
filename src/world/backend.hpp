// What a way of launching has to provide.
#pragma once

#include <atomic>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "control/channel.hpp"
#include "transport/transport.hpp"
#include "weightcast/options.hpp"
#include "weightcast/world.hpp"
#include "world/door.hpp"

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
  /// The transport for ranks without GPUs of their own. It joins the sorted `members`, who keep
  /// their numbers, and needs nothing of any other rank. Making one costs little and tells nobody.
  [[nodiscard]] virtual std::unique_ptr<transport::Connector> host_connector(
      const std::vector<int>& members) = 0;
  [[nodiscard]] virtual Transport host_transport() const = 0;

  /// Null unless the World is elastic. It lives as long as this does.
  [[nodiscard]] virtual world::Door* door() { return nullptr; }

  std::atomic<bool> has_broadcaster = false;
};

}  // namespace weightcast
