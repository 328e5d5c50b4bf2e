#pragma once

#include "cli/request.hpp"

namespace weightcast::cli {

class Job;

/// Runs `sync` or `doctor`, and gives the exit status. The build picks mpi.cpp or no_mpi.cpp.
[[nodiscard]] int run_as_rank(const Arguments& arguments);

/// `weightcast sync`, on one rank of the job.
void sync(Job& job, const Request& request);

/// `weightcast doctor`, likewise.
void doctor(Job& job, const Request& request);

/// `weightcast plan`.
void plan(const Request& request);

}  // namespace weightcast::cli
