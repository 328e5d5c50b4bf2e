// Which options are valid.
#pragma once

#include "weightcast/options.hpp"

namespace weightcast {

/// Throws UsageError for an option that is out of range, or at odds with another.
void check_options(const Options& options);

/// From a millisecond to 30 days.
[[nodiscard]] bool is_valid_timeout(Seconds timeout);

/// Throws UsageError for a timeout that is not valid.
void check_join_timeout(Seconds timeout);

}  // namespace weightcast
