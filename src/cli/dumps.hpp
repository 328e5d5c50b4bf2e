// The files of `--dump`: one for each rank of each engine that is left.
#pragma once

#include <vector>

#include "cli/job.hpp"
#include "cli/request.hpp"
#include "weightcast/layout.hpp"

namespace weightcast::cli {

/// Finds out now, not after the last update, that this rank's dump could not be written.
void prepare_dump(const Request& request, int rank);

/// A set of dumps with one missing would pass for a whole one, so all ranks keep theirs or none.
void dump_together(Job& job, const Request& request, const std::vector<Parameter>& parameters);

/// Removes any file under that rank's name, which would pass for this run's.
void remove_dump(const Request& request, int rank);

}  // namespace weightcast::cli
