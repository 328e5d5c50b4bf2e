// Launching with `mpirun`.
#pragma once

#include <mpi.h>

#include "weightcast/world.hpp"

namespace weightcast {

/// The ranks of `comm`, all of which must call this. Its own traffic is left alone.
///
/// Initialise MPI with `MPI_THREAD_SERIALIZED`, or with `MPI_THREAD_MULTIPLE` if the program calls
/// MPI from a hook or while `serve()` runs. Destroy every Broadcaster before `MPI_Finalize`.
[[nodiscard]] World mpi_world(MPI_Comm comm);

}  // namespace weightcast
