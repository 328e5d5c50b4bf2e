// What one rank of `doctor` finds out for itself.
#pragma once

#include <optional>
#include <vector>

#include "cli/doctor/diagnosis.hpp"
#include "cli/job.hpp"
#include "weightcast/options.hpp"

namespace weightcast::cli {

[[nodiscard]] View look_around(const Job& job);

/// Every rank calls this. Each link is a job of its own, with a trainer and an engine, so its rate
/// is what an update gets. Gives the link that this rank is an end of, if any, as measured.
[[nodiscard]] std::optional<Link> measure(const std::vector<Link>& round, const Job& job,
                                          const Options& options);

}  // namespace weightcast::cli
