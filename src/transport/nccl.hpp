// The transport for buffers in GPU memory.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "base/limits.hpp"
#include "transport/transport.hpp"

namespace weightcast::transport {

/// NCCL's version, such as `2.28.9`. Empty in a build without NCCL.
[[nodiscard]] std::string nccl_version();

struct NcclSetup {
  // Descriptions of the settings that must match among ranks for NCCL to connect them.
  std::vector<std::string> everywhere;
  std::vector<std::string> on_one_host;
  bool may_use_nvlink = false;
};

/// Empty in a build without NCCL.
[[nodiscard]] NcclSetup describe_nccl();

/// No two ranks may share a GPU, and all give the same `channels` for a peer on another node.
/// Throws UsageError in a build without NCCL.
[[nodiscard]] std::unique_ptr<Connector> nccl_connector(int gpu, int rank, int size,
                                                        int channels = kNcclChannelsOverPcie);

}  // namespace weightcast::transport
