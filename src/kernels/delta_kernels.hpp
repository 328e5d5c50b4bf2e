#pragma once

#include <tuple>

namespace weightcast::kernels {

using DeltaKernels = std::tuple<>;

}  // namespace weightcast::kernels
