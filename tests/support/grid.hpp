#pragma once

#include "kernels/digest_grid.hpp"
#include "kernels/grid.hpp"

namespace weightcast::test {

/// Runs a kernel's threads on the host. Backwards, because a GPU promises no order.
void run_grid(const auto& launch, unsigned blocks, unsigned threads) {
  for (unsigned block = blocks; block-- > 0;) {
    for (unsigned thread = threads; thread-- > 0;) {
      kernels::run_thread(launch, block, thread);
    }
  }
}

void run_grid(const auto& launch) {
  run_grid(launch, launch.grid.blocks(), kernels::kThreadsPerBlock);
}

}  // namespace weightcast::test
