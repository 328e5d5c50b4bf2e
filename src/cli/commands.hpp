#pragma once

#include "cli/job.hpp"
#include "cli/request.hpp"

namespace weightcast::cli {

/// `weightcast sync`, on one rank of the job.
void sync(Job& job, const Request& request);

/// `weightcast plan`.
void plan(const Request& request);

}  // namespace weightcast::cli
