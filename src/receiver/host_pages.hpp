// Releases host memory to the operating system while keeping its virtual addresses.
#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "weightcast/layout.hpp"

namespace weightcast::receiver {

/// Disjoint, and in order of address.
using Ranges = std::vector<std::span<std::byte>>;

/// The pages that hold nothing but elements of these tensors, and that nobody else uses. So a
/// tensor has none if it has gaps between its elements, or if its memory is shared, pinned or
/// read-only.
[[nodiscard]] Ranges own_pages(const Tensors& tensors);

/// The bytes of `pages` from each host tensor's first element to its last.
[[nodiscard]] Ranges bytes_within(const Ranges& pages, const Tensors& tensors);

/// Releases the pages, whose contents are lost. `regain` faults them in again.
void release(const Ranges& pages);
void regain(const Ranges& pages);

}  // namespace weightcast::receiver
