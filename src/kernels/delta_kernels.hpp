#pragma once

#include <tuple>

#include "kernels/patch_grid.hpp"

namespace weightcast::kernels {

using DeltaKernels = std::tuple<EncodeLaunch, JoinLaunch, ApplyLaunch>;

}  // namespace weightcast::kernels
