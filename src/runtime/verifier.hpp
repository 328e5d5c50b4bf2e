// One rank's part in a check.
#pragma once

#include "plan/verify_plan.hpp"
#include "runtime/job.hpp"
#include "runtime/progress_thread.hpp"

namespace weightcast::runtime {

/// Digests what the rank holds, and writes nothing, so generation may go on meanwhile. It needs
/// memory for a few copies of one parameter.
[[nodiscard]] plan::RankDigests digest_rank(Job& job, const plan::VerifyPlan& verify_plan,
                                            ProgressThread& progress);

}  // namespace weightcast::runtime
