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

#include "plan/itinerary.hpp"
#include "protocol/messages.hpp"
#include "update/pipeline/patch.hpp"
#include "update/trainer/source.hpp"

namespace weightcast::update {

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
  [[nodiscard]] protocol::DeltaOffer offer(const plan::Itinerary& itinerary,
                                           const plan::Subset& subset, const Source* source,
                                           bool holds_base, Workbench& workbench,
                                           const std::function<void()>& progress);
  void commit(protocol::Attempt attempt);

  /// For a patchable visit that starts on this rank.
  [[nodiscard]] Packed& packed(std::size_t visit) { return packed_[visit]; }

 private:
  void reserve(const plan::Itinerary& itinerary);

  std::optional<protocol::Attempt> base_;
  std::optional<plan::Subset> subset_;  // that the copy is laid out for
  std::unique_ptr<std::byte[]> copy_;   // NOLINT(modernize-avoid-c-arrays): it is not zeroed
  std::vector<Packed> packed_;
};

/// How many bytes each visit has on the wire. One with fewer than its bucket is a patch. Throws a
/// Failure if the lengths do not suit the itinerary.
[[nodiscard]] std::vector<std::int64_t> lengths_on_wire(const plan::Itinerary& itinerary,
                                                        const protocol::Lengths& lengths);

}  // namespace weightcast::update
