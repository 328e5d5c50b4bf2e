// GPU memory that other processes on the same GPU can map.
#pragma once

#include "device/segment.hpp"

namespace weightcast::device {

/// CUDA requires that the exported memory outlives every mapping of it.
[[nodiscard]] Export export_gpu_memory(int gpu, std::size_t bytes);
[[nodiscard]] std::shared_ptr<std::byte> map_gpu_memory(int gpu, const Bytes& handle);

}  // namespace weightcast::device
