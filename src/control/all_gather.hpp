#pragma once

#include <vector>

#include "control/channel.hpp"
#include "weightcast/options.hpp"

namespace weightcast::control {

/// Every rank gives some bytes and gets everybody's, by rank. The channel carries nothing else.
/// Throws LostRankError if they do not all arrive within `patience`.
///
/// Ranks of different releases meet here to find that out, so its messages must never change.
[[nodiscard]] std::vector<Bytes> all_gather(Channel& channel, int rank, int size, Bytes own,
                                            Seconds patience);

/// Waits until what was sent has left, and says whether it did so in time.
bool flush(Channel& channel, Seconds patience);

}  // namespace weightcast::control
