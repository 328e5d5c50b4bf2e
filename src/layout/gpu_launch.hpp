// The functions that gpu_launch.cpp implements, or no_gpu_launch.cpp in a build without CUDA.
#pragma once

#include "kernels/quantise.hpp"

namespace weightcast::layouts {

[[nodiscard]] bool has_gpu_kernels();

/// Puts the kernel on that GPU's current stream, or throws a Failure.
void launch_on(int gpu, const kernels::QuantiseLaunch& kernel);

}  // namespace weightcast::layouts
