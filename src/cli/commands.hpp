#pragma once

#include "cli/flags.hpp"

namespace weightcast::cli {

class MpiJob;

/// Runs `sync` or `doctor`, and gives the exit status. The program gets it from mpi.cpp or
/// no_mpi.cpp, and the Python package from its MPI plug-in.
[[nodiscard]] int run_as_rank(const Arguments& arguments);

/// `weightcast sync`, on one rank of the job.
void sync(MpiJob& job, const Flags& flags);

/// `weightcast doctor`, likewise.
void doctor(MpiJob& job, const Flags& flags);

/// `weightcast plan`.
void plan(const Flags& flags);

}  // namespace weightcast::cli
