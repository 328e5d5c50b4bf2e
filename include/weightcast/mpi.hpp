// Launching with `mpirun`.
#pragma once

#include <mpi.h>

#include "weightcast/world.hpp"

namespace weightcast {

/// The ranks of `comm`, all of which must call this. Its own traffic is left alone.
///
/// Initialise MPI with `MPI_THREAD_SERIALIZED`, or with `MPI_THREAD_MULTIPLE` if the program calls
/// MPI from a hook or while `serve()` runs. Destroy every Broadcaster before `MPI_Finalize`.
///
/// `mpirun --with-ft ulfm` selects the `ob1` PML for the whole program. Under that flag this
/// function installs a SIGPIPE handler that does nothing, unless the program handles or ignores
/// that signal. Do not lower `btl_tcp_eager_limit` below 60 KiB, because Open MPI can crash a
/// receiver whose sender dies in a message above that limit.
[[nodiscard]] World mpi_world(MPI_Comm comm);

}  // namespace weightcast
