// What differs between the programs made from one suite. Each links one definition of these, and
// of those in gpu.hpp.
#pragma once

#include "weightcast/options.hpp"

namespace weightcast::test {

/// Sets the transport and the GPU.
void select_backend(Options& options);

/// Runs on each rank after each test, and may fail it.
void settle_backend();

}  // namespace weightcast::test
