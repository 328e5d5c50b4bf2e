// Overlaps packing, the wire and unpacking, through the ring.
#pragma once

#include <functional>

#include "plan/itinerary.hpp"
#include "protocol/messages.hpp"
#include "update/pipeline/courier.hpp"
#include "update/pipeline/neighbours.hpp"

namespace weightcast::update {

/// What a rank does with its buckets. All of it runs on the calling thread, in the visits' order.
struct BucketWork {
  std::function<void(const plan::Visit&, device::Slot&)> pack;     ///< those that start here
  std::function<void(const plan::Visit&, device::Slot&)> deliver;  ///< those that it keeps
  /// If given, runs before each wave's visits, once the earlier ones are over and the wire is idle.
  std::function<void(plan::Index wave)> begin_wave = {};
};

/// Takes every bucket through this rank. Returns the bytes moved once the wire is idle, though the
/// last deliveries may still be on the stream. `lengths` are the visits' on the wire.
[[nodiscard]] protocol::Tally run_pipeline(const plan::Itinerary& itinerary,
                                           std::span<const std::int64_t> lengths, Ring& ring,
                                           Loans& loans, Courier& courier, const BucketWork& work);

}  // namespace weightcast::update
