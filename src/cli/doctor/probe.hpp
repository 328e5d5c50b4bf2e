// What one rank of `doctor` finds out for itself.
#pragma once

#include "cli/doctor/diagnosis.hpp"
#include "cli/mpi_job.hpp"

namespace weightcast::cli {

[[nodiscard]] RankInfo describe_rank(const MpiJob& job);

/// Both ends call this, with a World of the two. They act as a trainer and an engine, so the rate
/// is what an update gets.
[[nodiscard]] Link measure(Link link, const World& pair, MpiJob& job);

}  // namespace weightcast::cli
