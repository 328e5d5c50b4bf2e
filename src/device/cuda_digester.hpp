// Computes digests on a GPU.
#pragma once

#include <memory>

#include "device/device.hpp"

namespace weightcast::device {

/// Each `add` with terms on the GPU is one kernel launch.
[[nodiscard]] std::unique_ptr<Digester> make_cuda_digester(int gpu);

}  // namespace weightcast::device
