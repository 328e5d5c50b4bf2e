// Reads a trainer's stream a wave at a time, in step with the other trainer ranks.
#pragma once

#include "update/job.hpp"
#include "update/pipeline/courier.hpp"
#include "update/trainer/snapshot.hpp"

namespace weightcast::update {

/// Ends the update at once if the trainer's `work` fails. A mere no would leave the other ranks
/// waiting for this one's buckets, or in its stream's collectives.
void or_withdraw(Courier& courier, const std::function<void()>& work);

/// Reads and scans up to the end of `wave`, which counts from 1, and keeps the items of that wave
/// that this rank sends. With the last wave, or any beyond it, the stream must end.
void read_wave(Job& job, const plan::Itinerary& itinerary, plan::Index wave, Snapshot& snapshot,
               Courier& courier);

}  // namespace weightcast::update
