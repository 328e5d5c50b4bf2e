#pragma once

#include <tuple>

namespace weightcast::kernels {

using LayoutKernels = std::tuple<>;

}  // namespace weightcast::kernels
