#pragma once

#include <tuple>

#include "kernels/quantise.hpp"

namespace weightcast::kernels {

using LayoutKernels = std::tuple<QuantiseLaunch>;

}  // namespace weightcast::kernels
