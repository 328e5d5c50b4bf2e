// What differs with the build, which picks cuda.cpp or no_cuda.cpp.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "device/device.hpp"
#include "weightcast/setup.hpp"

namespace weightcast::device {

/// The GPU half of `open`.
[[nodiscard]] std::shared_ptr<Device> open_cuda(int gpu);

/// As in Setup.
[[nodiscard]] std::string driver_version();
[[nodiscard]] std::vector<Setup::Gpu> list_gpus();

}  // namespace weightcast::device
