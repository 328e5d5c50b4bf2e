#include "base/failure.hpp"
#include "transport/ucx.hpp"

namespace weightcast::transport {

Setup::Ucx describe_ucx() { return {.obstacle = "weightcast was built without UCX"}; }

std::unique_ptr<Connector> ucx_connector(const std::vector<int>& /*members*/, int /*rank*/,
                                         std::optional<int> /*gpu*/, device::Memory /*memory*/) {
  throw Failure(describe_ucx().obstacle);
}

}  // namespace weightcast::transport
