// Lets an update omit the tensors that training does not change, once every engine holds them.
#pragma once

#include <optional>
#include <vector>

#include "plan/probes.hpp"

namespace weightcast::plan {

/// How one rank sees an update that omits the untrained tensors.
struct Omission {
  /// The tensors that train, and those that some engine cannot take apart from them.
  Subset sent;
  /// For each entry of the rank's trainer manifest, whether the update omits it.
  std::vector<bool> is_omitted;

  /// Whether the probe is among those that show if the omitted tensors have changed.
  [[nodiscard]] bool watches(const Probe& probe) const {
    return !probe.tie && is_omitted[probe.copy.entry];
  }
  /// Adds to the schedule for `sent` the probes of the full one that watch the omitted tensors.
  void add_probes(const RankSchedule& full, RankSchedule& partial) const;
};

/// Gives nothing if such an update would send everything or nothing, or if any rank streams.
[[nodiscard]] std::optional<Omission> find_omission(const Roster& roster, int rank);

}  // namespace weightcast::plan
