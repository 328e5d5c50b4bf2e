// The inner loop of a scan on the host. Every update waits for it, so it must run at memory speed.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>

#include "kernels/copy.hpp"

namespace weightcast::kernels {

/// Whether this processor has such a loop for the copy's dtypes and strides.
[[nodiscard]] bool can_scan_pages(const Copy& copy);

/// Digests whole pages of the copy's packed box, from page `first` on, which lie in one row of the
/// tensor at `from`. It returns nothing if they may have a flaw, and the caller must then rescan
/// them.
[[nodiscard]] std::optional<std::uint64_t> scan_pages(const Copy& copy, const std::byte* from,
                                                      std::int64_t first, std::int64_t count);

}  // namespace weightcast::kernels
