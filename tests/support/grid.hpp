#pragma once

#include "kernels/block.hpp"

namespace weightcast::test {

/// Runs a kernel's blocks on the host. Backwards, because a GPU promises no order.
void run_grid(const auto& kernel) {
  for (unsigned block = kernel.blocks(); block-- > 0;) {
    kernel.run(kernels::Block(block));
  }
}

}  // namespace weightcast::test
