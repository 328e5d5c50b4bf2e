#pragma once

#include <memory>

#include "device/device.hpp"

namespace weightcast::device {

/// The GPU half of `open`. The build picks cuda.cpp or no_cuda.cpp.
[[nodiscard]] std::shared_ptr<Device> open_cuda(int gpu);

}  // namespace weightcast::device
