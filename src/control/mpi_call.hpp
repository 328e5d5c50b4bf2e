// The two rules for every MPI call that the library makes.
#pragma once

#include <mutex>
#include <string_view>

namespace weightcast::control {

/// Held around MPI calls, so that `MPI_THREAD_SERIALIZED` is enough.
[[nodiscard]] std::unique_lock<std::mutex> lock_mpi();

/// Throws a Failure, in MPI's own words, unless `code` is `MPI_SUCCESS`.
void check_mpi(int code, std::string_view doing);

}  // namespace weightcast::control
