// The coordinator's side of a late engine's coming.
#pragma once

#include "runtime/job.hpp"

namespace weightcast::runtime {

/// Admits each engine that waits at the door, if the next update could serve it, and otherwise
/// tells it why not. Whatever is wrong with one, the others hear nothing of it.
void admit_waiting_engines(Job& job);

/// For when the job ends.
void turn_away_waiting_engines(Job& job);

}  // namespace weightcast::runtime
