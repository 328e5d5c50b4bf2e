// The transport over a backend of torch.distributed that the user has named.
#pragma once

#include <memory>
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
  c10::Device device = c10::kCPU;  ///< where the backend wants its tensors
  int rank = 0;
  int size = 0;
};

/// Each connection is a new backend, with keys of its own in the store and encrypted values.
[[nodiscard]] std::unique_ptr<Connector> torch_connector(TorchGroup group);

}  // namespace weightcast::transport
