#pragma once

#include "commit/messages.hpp"
#include "weightcast/broadcaster.hpp"

namespace weightcast::runtime {

/// Makes the report of an update that succeeded.
[[nodiscard]] Report report_of(const commit::UpdateStats& stats, Version version,
                               std::int64_t buckets);

}  // namespace weightcast::runtime
