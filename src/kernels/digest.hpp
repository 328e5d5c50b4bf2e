// A checksum of a box that can be taken in pieces, on any ranks, and added up.
#pragma once

#include <cstdint>

#include "kernels/copy.hpp"

namespace weightcast::kernels {

/// Digests, on the host, the bytes that `pack` would produce. Each is keyed on its position in the
/// box, so `Run::first` counts and `Run::offset` does not. The digests of runs that partition a box
/// add up, modulo 2^64, to the digest of the whole. The box's shape and dtype are not part of it.
///
/// It is linear with fixed keys, so it guards against accidents and not against an adversary. It
/// always shows a change within one aligned 4-byte word, and two flipped bits or two exchanged
/// words within one aligned KiB. Any other change escapes with odds of about 2^-30 at worst, which
/// fall towards 2^-63 as it spreads over more KiBs and into the words' low bits.
[[nodiscard]] std::uint64_t digest(const Copy& copy);

/// The digest and, if the copy `is_scanned`, its flaws, in one pass over its memory.
[[nodiscard]] Scan scan(const Copy& copy);

/// Whether the tensor holds the run just as a bucket would, in rows long enough to process singly.
[[nodiscard]] bool has_long_rows(const Copy& copy);

/// Copies a run that has long rows, and digests the very bytes that it stored. The arithmetic
/// overlaps the wait for memory.
[[nodiscard]] std::uint64_t move_and_digest(Direction direction, const Copy& copy,
                                            std::byte* bucket, Stores stores);

}  // namespace weightcast::kernels
