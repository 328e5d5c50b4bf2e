// Overlaps packing, the wire and unpacking, through the ring.
#pragma once

#include <functional>

#include "commit/messages.hpp"
#include "plan/rank_schedule.hpp"
#include "runtime/pipeline/local_peers.hpp"
#include "runtime/progress_thread.hpp"

namespace weightcast::runtime {

/// What a rank does with its buckets. All of it runs on the calling thread, in the visits' order.
struct BucketWork {
  std::function<void(const plan::BucketOp&, device::Slot&)> pack;     ///< those that start here
  std::function<void(const plan::BucketOp&, device::Slot&)> deliver;  ///< those that it keeps
  /// If given, runs before each wave's visits, once the earlier ones are over and the wire is idle.
  std::function<void(plan::Index wave)> begin_wave = {};
};

/// Takes every bucket through this rank. Returns the bytes moved once the wire is idle, though the
/// last deliveries may still be on the stream. `lengths` are the visits' on the wire.
[[nodiscard]] commit::RankStats run_pipeline(const plan::RankSchedule& schedule,
                                             std::span<const std::int64_t> lengths, Ring& ring,
                                             SlotLeases& leases, ProgressThread& progress,
                                             const BucketWork& work);

}  // namespace weightcast::runtime
