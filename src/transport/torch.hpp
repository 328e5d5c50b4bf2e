// The transport over a backend of torch.distributed, for buffers in host memory.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "control/clients.hpp"
#include "transport/transport.hpp"
#include "weightcast/store.hpp"

namespace weightcast::transport {

struct TorchGroup {
  control::Clients clients;
  std::string name;  ///< starts every key
  int rank = 0;
  int size = 0;
  BackendFactory make_backend = {};
  /// For a backend that cannot take the buffers themselves: where it gets copies of them.
  std::optional<c10::Device> device = std::nullopt;
  /// What errors call each rank, if not by its number here.
  std::vector<int> world_ranks = {};
};

/// Each connection is a new backend, made with keys of its own in the store.
[[nodiscard]] std::unique_ptr<Connector> torch_connector(TorchGroup group);

/// Gloo, listening on `address` alone.
[[nodiscard]] BackendFactory gloo_factory(std::string address);

}  // namespace weightcast::transport
