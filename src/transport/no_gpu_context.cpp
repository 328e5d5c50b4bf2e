#include "transport/gpu_context.hpp"

namespace weightcast::transport {

std::shared_ptr<void> enter_gpu_context(std::optional<int> /*gpu*/) { return nullptr; }

}  // namespace weightcast::transport
