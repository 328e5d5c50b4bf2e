#pragma once

#include <memory>
#include <optional>

namespace weightcast::transport {

/// While the result lives, the calling thread's CUDA context is that of the GPU, if there is one.
/// UCX calls CUDA's driver, which unlike the runtime does not select a context by itself.
[[nodiscard]] std::shared_ptr<void> enter_gpu_context(std::optional<int> gpu);

}  // namespace weightcast::transport
