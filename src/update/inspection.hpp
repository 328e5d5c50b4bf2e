// One rank's part in a check.
#pragma once

#include "plan/audit.hpp"
#include "update/job.hpp"
#include "update/pipeline/courier.hpp"

namespace weightcast::update {

/// Digests what the rank holds, and writes nothing, so generation may go on meanwhile. It needs
/// memory for a few copies of one parameter.
[[nodiscard]] plan::Statement inspect(Job& job, const plan::Audit& audit, Courier& courier);

}  // namespace weightcast::update
