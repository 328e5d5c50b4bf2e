// One rank's part in the transfer phase: from its shards into buckets, and from buckets into its
// parameters.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "runtime/job.hpp"
#include "runtime/pipeline/local_peers.hpp"
#include "runtime/progress_thread.hpp"
#include "runtime/reports/timeline.hpp"
#include "sender/snapshot.hpp"

namespace weightcast::runtime {

struct TransferResult {
  commit::RankStats stats;
  std::optional<std::uint64_t> packed;  ///< a digest of what this rank packed, if anything
  std::uint64_t quantised = 0;          ///< the share of that digest that is of codes and scales
  commit::Checksums checksums = {};
};

/// Returning is a yes vote, so by then every byte has landed and been post-processed. A rank
/// that streams fills its `snapshot` as it reads; one that does not train has none.
[[nodiscard]] TransferResult transfer(Job& job, const plan::RankSchedule& schedule,
                                      const std::vector<plan::Write>& writes,
                                      const commit::Lengths& lengths, sender::Snapshot* snapshot,
                                      SlotLeases& leases, ProgressThread& progress,
                                      Timeline& timeline);

}  // namespace weightcast::runtime
