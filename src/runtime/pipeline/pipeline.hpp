// Overlaps packing, transfers and unpacking, through the ring.
#pragma once

#include <functional>

#include "commit/messages.hpp"
#include "plan/rank_schedule.hpp"
#include "runtime/pipeline/local_peers.hpp"
#include "runtime/progress_thread.hpp"

namespace weightcast::runtime {

/// Callbacks for a rank's buckets. All run on the calling thread, in the order of the ops.
struct BucketWork {
  std::function<void(const plan::BucketOp&, device::Slot&)> pack;  ///< if this rank is the source
  std::function<void(const plan::BucketOp&, device::Slot&)> unpack;
  std::function<void(const plan::BucketOp&)> post_process;  ///< after each `unpack`
  /// If given, it may return a slot over a tensor's own memory, to use instead of the ring's.
  std::function<std::unique_ptr<device::Slot>(const plan::BucketOp&)> slot_in_tensor = {};
  /// If given, runs before each wave, once earlier ops have finished and the transport is idle.
  std::function<void(plan::Index wave)> begin_wave = {};
};

/// Runs all of this rank's ops. Returns the bytes moved once the transport is idle, though the last
/// unpacks may still be on the stream. `lengths` are the bytes that each op transfers.
[[nodiscard]] commit::RankStats run_pipeline(const plan::RankSchedule& schedule,
                                             std::span<const std::int64_t> lengths, Ring& ring,
                                             SlotLeases& leases, ProgressThread& progress,
                                             const BucketWork& work);

}  // namespace weightcast::runtime
