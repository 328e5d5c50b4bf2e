#pragma once

#include <nccl.h>

#include <memory>

#include "transport/nccl_communicator.hpp"
#include "transport/transport.hpp"

namespace weightcast::transport {

/// Begins to connect. Threads of the connection's own make all of its CUDA and NCCL calls.
[[nodiscard]] std::unique_ptr<Connection> nccl_connection(const NcclRank& self,
                                                          const ncclUniqueId& id);

}  // namespace weightcast::transport
