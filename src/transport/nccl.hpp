// The transport for buffers in GPU memory.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "transport/transport.hpp"

namespace weightcast::transport {

/// As in `2.28.9`. Empty in a build without NCCL.
[[nodiscard]] std::string nccl_version();

/// In words, what must be alike among ranks for NCCL to connect them.
struct NcclRequirements {
  std::vector<std::string> everywhere;
  std::vector<std::string> on_one_host;
};

/// Empty in a build without NCCL.
[[nodiscard]] NcclRequirements describe_nccl();

/// No two ranks may share a GPU. Throws UsageError in a build without NCCL.
[[nodiscard]] std::unique_ptr<Connector> nccl_connector(int gpu, int rank, int size);

}  // namespace weightcast::transport
