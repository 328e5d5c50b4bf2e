#pragma once

#include "kernels/grid.hpp"

namespace weightcast::test {

/// Runs the copy kernel's threads on the host. Backwards, because a GPU promises no order.
inline void run_grid(const kernels::Launch& launch, unsigned blocks, unsigned threads) {
  for (unsigned block = blocks; block-- > 0;) {
    for (unsigned thread = threads; thread-- > 0;) {
      kernels::run_thread(launch, block, thread);
    }
  }
}

}  // namespace weightcast::test
