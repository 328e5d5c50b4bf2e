// A Connection over a non-blocking NCCL communicator, which can be aborted at any time.
#pragma once

#include <nccl.h>

#include <memory>

#include "transport/nccl_communicator.hpp"
#include "transport/transport.hpp"

namespace weightcast::transport {

/// Begins to connect. The connection makes all of its CUDA and NCCL calls on its own threads.
[[nodiscard]] std::unique_ptr<Connection> nccl_connection(const NcclRank& self,
                                                          const ncclUniqueId& id);

[[nodiscard]] std::unique_ptr<Fence> nccl_fence(int gpu);

}  // namespace weightcast::transport
