#pragma once

#include "protocol/messages.hpp"
#include "weightcast/broadcaster.hpp"

namespace weightcast::update {

/// Of an update that succeeded.
[[nodiscard]] Report report_of(const protocol::Account& account, Version version,
                               std::int64_t buckets);

}  // namespace weightcast::update
