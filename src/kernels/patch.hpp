// The elements of a run that have changed, and their new values.
//
// A patch is a list of gaps. A gap is one byte: so many elements keep their values, and the next
// takes the value that follows the gap. The largest gap has no value, and only skips.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>

#include "kernels/copy.hpp"

namespace weightcast::kernels {

/// Makes `base` equal to `present`, and writes the patch that would do the same. Returns its
/// length, or nothing if it does not fit. Elements have 1, 2, 4 or 8 bytes.
[[nodiscard]] std::optional<std::size_t> make_patch(std::span<const std::byte> present,
                                                    std::byte* base, std::size_t element_size,
                                                    std::span<std::byte> patch);

/// Writes a patch into the run of a host tensor that is not cast. Whatever the patch holds, nothing
/// outside the run is touched: a damaged one is found by the run's digest afterwards.
void apply_patch(std::span<const std::byte> patch, const Copy& copy);

}  // namespace weightcast::kernels
