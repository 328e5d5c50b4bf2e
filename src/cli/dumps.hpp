// The files of `--dump`: one for each rank of each engine that is left.
//
// A dump holds a rank's runtime tensors, contiguous, under vLLM's names and global layer numbers.
// They start as 0xFF bytes, so a dump shows any byte that no update wrote. If one rank cannot write
// its file, the others remove theirs.
#pragma once

#include <vector>

#include "cli/flags.hpp"
#include "weightcast/layout.hpp"

namespace weightcast::cli {

/// Throws if this rank's dump could not be written, so that the job fails before its first update.
void prepare_dump(const Flags& flags, int rank);

/// Does nothing on a trainer rank, or without `--dump`.
void write_dump(const Flags& flags, int rank, const std::vector<Parameter>& parameters);

/// Removes that rank's dump file, so that an old one is not mistaken for this run's.
void remove_dump(const Flags& flags, int rank);

}  // namespace weightcast::cli
