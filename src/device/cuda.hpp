// The functions that cuda.cpp implements, or no_cuda.cpp in a build without CUDA.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "device/device.hpp"
#include "weightcast/setup.hpp"

namespace weightcast::device {

/// The GPU half of `open`.
[[nodiscard]] std::shared_ptr<Device> open_cuda(int gpu);

/// These give `Setup::driver` and `Setup::gpus`.
[[nodiscard]] std::string driver_version();
[[nodiscard]] std::vector<Setup::Gpu> list_gpus();

}  // namespace weightcast::device
