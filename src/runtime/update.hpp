// One update or check, as one rank lives it. `protocol/phase.hpp` lists the steps.
#pragma once

#include <optional>
#include <stop_token>

#include "runtime/call.hpp"
#include "runtime/job.hpp"

namespace weightcast::runtime {

/// A trainer rank brings a call.
Report lead(Job& job, Call& call);

/// Any other rank waits to be told, and gets nothing if `stop` is requested first or no update can
/// come.
std::optional<Report> follow(Job& job, const std::stop_token& stop);

}  // namespace weightcast::runtime
