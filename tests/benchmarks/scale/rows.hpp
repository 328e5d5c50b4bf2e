// Each row runs a job, verifies it, and gives what it measured. docs/speed.md has the results.
#pragma once

#include <nlohmann/json.hpp>

#include "weightcast/model.hpp"
#include "weightcast/options.hpp"

namespace weightcast::benchmark {

using Record = nlohmann::json;

// These jobs are of real Broadcasters, each in a process of its own.
[[nodiscard]] Record measure_join(int trainers, int engines, int tensors);
[[nodiscard]] Record measure_latency(int updates, bool share_rings);
[[nodiscard]] Record measure_descriptors(int trainers, int engines);

struct IdlePeriod {
  Seconds settle;  ///< from an update until the count begins
  Seconds counted;
};

[[nodiscard]] Record measure_idle_over_store(const IdlePeriod& period, bool is_elastic);
/// Under mpirun. The result is null on all ranks but the last.
[[nodiscard]] Record measure_idle_under_mpi(const IdlePeriod& period);

/// The members of this job join and commit, but hold no tensors.
[[nodiscard]] Record measure_control(const Model& model, const TrainerSizes& trainer,
                                     const RolloutSizes& rollout, int updates);

}  // namespace weightcast::benchmark
