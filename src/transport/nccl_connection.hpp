#pragma once

#include <nccl.h>

#include <memory>

#include "transport/transport.hpp"

namespace weightcast::transport {

/// Begins to connect. Threads of the connection's own make all of its CUDA and NCCL calls.
[[nodiscard]] std::unique_ptr<Connection> nccl_connection(int gpu, int rank, int size,
                                                          const ncclUniqueId& id);

}  // namespace weightcast::transport
