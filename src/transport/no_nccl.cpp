#include "transport/nccl.hpp"
#include "weightcast/error.hpp"

namespace weightcast::transport {

std::string nccl_version() { return {}; }
NcclSetup describe_nccl() { return {}; }

std::unique_ptr<Connector> nccl_connector(int /*gpu*/, int /*rank*/, int /*size*/,
                                          int /*channels*/) {
  throw UsageError(
      "weightcast was built without NCCL; use the MPI transport, or rebuild with "
      "-DWEIGHTCAST_CUDA=ON");
}

}  // namespace weightcast::transport
