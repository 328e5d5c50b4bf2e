// The transport over a backend of torch.distributed that the user has named.
#pragma once

#include <memory>
#include <optional>
#include <string>

#include "control/secret.hpp"
#include "transport/transport.hpp"
#include "weightcast/store.hpp"

namespace weightcast::transport {

struct TorchGroup {
  weightcast::Store store;
  control::Secret secret;
  std::string name;  ///< starts every key
  BackendFactory make_backend;
  /// Where the backend wants its tensors. Without one, it works directly on the host's buffers.
  std::optional<c10::Device> device = std::nullopt;
  int rank = 0;
  int size = 0;
};

/// Each connection is a new backend, with keys of its own in the store and encrypted values.
[[nodiscard]] std::unique_ptr<Connector> torch_connector(TorchGroup group);

}  // namespace weightcast::transport
