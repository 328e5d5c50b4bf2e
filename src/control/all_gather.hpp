#pragma once

#include <functional>
#include <optional>
#include <vector>

#include "control/channel.hpp"
#include "weightcast/options.hpp"

namespace weightcast::control {

/// Reasons to end the wait, as bytes that the others can read.
struct Objections {
  std::function<std::optional<Bytes>()> own;  ///< asked again and again
  std::function<Bytes(int rank)> to_death;
};

/// Every rank gives some bytes and gets everybody's, by rank. The channel carries nothing else.
/// Throws LostRankError if they do not all arrive within `patience`. A rank that objects gets its
/// objection in everybody's place, as do the others, now or at their next call.
///
/// Ranks of different releases meet here to find that out, so its messages must never change.
[[nodiscard]] std::vector<Bytes> all_gather(Channel& channel, int rank, int size, Bytes own,
                                            Seconds patience, const Objections& objections);

/// Waits until what was sent has left, and says whether it did so in time.
bool flush(Channel& channel, Seconds patience);

}  // namespace weightcast::control
