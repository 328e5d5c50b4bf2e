// What the double requires of the memory that the layout kernels are given.
#pragma once

#include "kernels/layout_kernels.hpp"
#include "support/gpu_double/state.hpp"

namespace weightcast::test::gpu_double {}  // namespace weightcast::test::gpu_double
