// One rank's part in the transfer phase: from its shards into buckets, and from buckets into its
// parameters.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "update/job.hpp"
#include "update/pipeline/courier.hpp"
#include "update/pipeline/neighbours.hpp"
#include "update/reports/timeline.hpp"
#include "update/trainer/snapshot.hpp"

namespace weightcast::update {

struct Transferred {
  protocol::Tally tally;
  std::optional<std::uint64_t> packed;  ///< a digest of what this rank packed, if anything
  std::uint64_t quantised = 0;          ///< the share of that digest that is of codes and scales
  std::vector<protocol::Checksum> checksums = {};
};

/// Returning is a yes vote, so by then every byte has landed and been post-processed. A rank
/// that streams fills its `snapshot` as it reads; one that does not train has none.
[[nodiscard]] Transferred transfer(Job& job, const plan::Itinerary& itinerary,
                                   const std::vector<plan::Write>& writes,
                                   const protocol::Lengths& lengths, Snapshot* snapshot,
                                   Loans& loans, Courier& courier, Timeline& timeline);

}  // namespace weightcast::update
