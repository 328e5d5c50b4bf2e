// One rank's part in sending only changes.
//
// While engines still generate, a source packs its patchable buckets, compares them with its copy
// of the last commit, and says how long each patch is. The copy then holds the new version, so the
// transfer reads no shard for those buckets, whether they go as patches or whole.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "commit/messages.hpp"
#include "plan/rank_schedule.hpp"
#include "runtime/pipeline/patch.hpp"
#include "sender/source.hpp"

namespace weightcast::runtime {

/// It lasts for an epoch, since another plan has other buckets.
class Deltas {
 public:
  struct Packed {
    std::span<std::byte> whole;
    Bytes patch;
    std::uint64_t checksum = 0;  ///< of the whole
  };

  /// Until `commit`, the next update has no base. `source` is null on a rank that has none, and
  /// `holds_base` is false if its engine has lost any of its weights.
  [[nodiscard]] commit::DeltaOffer offer(const plan::RankSchedule& schedule,
                                         const plan::Subset& subset, const sender::Source* source,
                                         bool holds_base, HostScratch& scratch,
                                         const std::function<void()>& progress);
  void commit(commit::Attempt attempt);

  /// For a patchable visit that starts on this rank.
  [[nodiscard]] Packed& packed(std::size_t op) { return packed_[op]; }

 private:
  void reserve(const plan::RankSchedule& schedule);

  std::optional<commit::Attempt> base_;
  std::optional<plan::Subset> subset_;  // that the copy is laid out for
  std::unique_ptr<std::byte[]> copy_;   // NOLINT(modernize-avoid-c-arrays): it is not zeroed
  std::vector<Packed> packed_;
};

/// How many bytes each visit has on the wire. One with fewer than its bucket is a patch. Throws a
/// Failure if the lengths do not suit the itinerary.
[[nodiscard]] std::vector<std::int64_t> lengths_on_wire(const plan::RankSchedule& schedule,
                                                        const commit::Lengths& lengths);

}  // namespace weightcast::runtime
