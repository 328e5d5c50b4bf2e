// What a transfer needs before it starts: its buffers, a connection, and each of its links. All of
// it comes before any weight is invalidated, so a failure here leaves the engines serving.
#pragma once

#include "runtime/job.hpp"
#include "runtime/progress_thread.hpp"

namespace weightcast::runtime {

/// Allocates the ring, unless the one that the rank has is large enough.
void reserve_ring(Job& job, const plan::RankSchedule& schedule);

/// Does the same for the ring and the kernels' tables, and tells the local peers where the ring is.
/// The source's shards must have been found.
void reserve_buffers(Job& job, const plan::RankSchedule& schedule);

/// Maps the rings that the schedule borrows from, whose owners have all reserved their buffers.
[[nodiscard]] std::unique_ptr<SlotLeases> open_leases(Job& job, const plan::RankSchedule& schedule,
                                                      commit::Attempt attempt);

/// The phase `connect`. It returns once a new connection is established.
void connect(Job& job, const plan::RankSchedule& schedule, const commit::Connect& order,
             ProgressThread& progress);

/// The phase `handshake`. It returns once a byte has passed over each of the schedule's links.
void shake_hands(Job& job, const plan::RankSchedule& schedule, ProgressThread& progress);

}  // namespace weightcast::runtime
