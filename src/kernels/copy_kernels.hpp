#pragma once

#include <tuple>

#include "kernels/digest_grid.hpp"
#include "kernels/grid.hpp"

namespace weightcast::kernels {

using CopyKernels = std::tuple<CopyLaunch, DigestLaunch>;

}  // namespace weightcast::kernels
