// For tests that every rank of an `mpirun` job runs at once.
#pragma once

#include "weightcast/options.hpp"

namespace weightcast::test {

/// In `MPI_COMM_WORLD`.
[[nodiscard]] int rank();
[[nodiscard]] int size();
[[nodiscard]] inline bool is_last() { return rank() == size() - 1; }

/// Returns once every rank has called it. Unlike `MPI_Barrier`, it waits without using a core.
void barrier();

/// The transport and GPU of this run, with timeouts short enough for a test.
[[nodiscard]] Options options();

}  // namespace weightcast::test
