// The transport for buffers in GPU memory.
#pragma once

#include <memory>

#include "transport/transport.hpp"

namespace weightcast::transport {

/// Whether weightcast was built with NCCL. It says nothing of this machine's GPUs.
[[nodiscard]] bool has_nccl();

/// No two ranks may share a GPU. Throws UsageError without `has_nccl()`.
[[nodiscard]] std::unique_ptr<Connector> nccl_connector(int gpu, int rank, int size);

}  // namespace weightcast::transport
