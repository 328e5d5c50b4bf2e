// What the double requires of the memory that the delta kernels are given.
#pragma once

#include "kernels/delta_kernels.hpp"
#include "support/gpu_double/state.hpp"

namespace weightcast::test::gpu_double {}  // namespace weightcast::test::gpu_double
