// Outliving other ranks, as under `mpirun --with-ft ulfm`. Otherwise a death ends the whole job,
// and these find nothing and do nothing. Call them with the MPI lock held.
#pragma once

#include <mpi.h>

#include <cstddef>
#include <vector>

namespace weightcast::control {

/// Whether an error code says that the peer is dead.
[[nodiscard]] bool is_death(int code);

/// Lets receives from any source go on after the deaths so far, and returns how many those are.
[[nodiscard]] std::size_t acknowledge_deaths(MPI_Comm comm);
[[nodiscard]] std::vector<int> dead_ranks(MPI_Comm comm);

/// MPI writes to the sockets of the dead, from any thread that calls it. This gives SIGPIPE a
/// handler that does nothing, unless the program has chosen what to do with it.
void survive_broken_pipes();

}  // namespace weightcast::control
