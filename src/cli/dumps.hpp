// The files of `--dump`: one for each rank of each engine that is left.
#pragma once

#include <vector>

#include "cli/flags.hpp"
#include "weightcast/layout.hpp"

namespace weightcast::cli {

/// Finds out now, not after the last update, that this rank's dump could not be written.
void prepare_dump(const Flags& flags, int rank);

/// Does nothing on a trainer rank, or without `--dump`.
void write_dump(const Flags& flags, int rank, const std::vector<Parameter>& parameters);

/// Removes any file under that rank's name, which would pass for this run's.
void remove_dump(const Flags& flags, int rank);

}  // namespace weightcast::cli
