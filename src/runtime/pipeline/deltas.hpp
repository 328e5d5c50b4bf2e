// One rank's part in a delta update, which sends only the elements that changed.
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

/// A rank's delta state. It lasts for one epoch, since another plan has other buckets.
class Deltas {
 public:
  struct Packed {
    std::span<std::byte> whole;
    Bytes patch;
    std::uint64_t checksum = 0;  ///< of the complete bucket
  };

  /// Computes this rank's patches. Until `commit`, the next update has no base. `source` is null on
  /// a rank without a trainer, and `holds_base` is false if its engine has lost any weights.
  [[nodiscard]] commit::DeltaOffer offer(const plan::RankSchedule& schedule,
                                         const plan::Subset& subset, const sender::Source* source,
                                         bool holds_base, HostScratch& scratch,
                                         const std::function<void()>& progress);
  void commit(commit::Attempt attempt);

  /// The packed bucket of a patchable op whose source is this rank.
  [[nodiscard]] Packed& packed(std::size_t op) { return packed_[op]; }

 private:
  void reserve(const plan::RankSchedule& schedule);

  std::optional<commit::Attempt> base_;
  std::optional<plan::Subset> subset_;  // the subset that `copy_` is laid out for
  std::unique_ptr<std::byte[]> copy_;   // NOLINT(modernize-avoid-c-arrays): it is not zeroed
  std::vector<Packed> packed_;
};

/// How many bytes each op sends or receives. An op with fewer than its bucket carries a patch.
/// Throws a Failure if the lengths do not fit the schedule.
[[nodiscard]] std::vector<std::int64_t> transferred_lengths(const plan::RankSchedule& schedule,
                                                            const commit::Lengths& lengths);

}  // namespace weightcast::runtime
