// Reads a trainer's stream a wave at a time, in step with the other trainer ranks.
#pragma once

#include "runtime/job.hpp"
#include "runtime/progress_thread.hpp"
#include "sender/snapshot.hpp"

namespace weightcast::runtime {

/// Aborts the update at once if the trainer's `work` throws. Only answering no would leave the
/// other ranks waiting for this one's buckets, or in its stream's collectives.
void or_abort(ProgressThread& progress, const std::function<void()>& work);

/// Reads and scans up to the end of `wave`, which counts from 1, and keeps the items of that wave
/// that this rank sends. With the last wave, or any beyond it, the stream must end.
void read_wave(Job& job, const plan::RankSchedule& schedule, plan::Index wave,
               sender::Snapshot& snapshot, ProgressThread& progress);

}  // namespace weightcast::runtime
