// Overlaps packing, the wire and unpacking, through the ring.
#pragma once

#include <functional>

#include "plan/itinerary.hpp"
#include "protocol/messages.hpp"
#include "update/courier.hpp"

namespace weightcast::update {

using BucketWork = std::function<void(const plan::Visit&, device::Slot&)>;

/// Takes every bucket through this rank. `pack` runs for those that start here, and `deliver` for
/// those that it keeps, both in the order of the visits and on the calling thread. Returns the
/// bytes moved once the wire is idle, though the last deliveries may still be on the stream.
[[nodiscard]] protocol::Tally run_pipeline(const plan::Itinerary& itinerary, Ring& ring, int rank,
                                           Courier& courier, const BucketWork& pack,
                                           const BucketWork& deliver);

}  // namespace weightcast::update
