// One rank's part in a delta update, which sends only the elements that changed.
//
// While engines still generate, a source packs its patchable buckets, compares them with its copy
// of the last commit, and says how long each patch is. The copy then holds the new version, so the
// transfer reads no shard for those buckets, whether they go as patches or whole.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "commit/messages.hpp"
#include "plan/rank_schedule.hpp"
#include "runtime/pipeline/gpu_patches.hpp"
#include "sender/source.hpp"

namespace weightcast::runtime {

/// A rank's delta state. It lasts for one epoch, since another plan has other buckets.
class Deltas {
 public:
  /// A bucket that this rank has compared. On a rank with a GPU, the GPU can read both spans.
  struct Packed {
    std::span<std::byte> whole;
    std::optional<std::span<std::byte>> patch = std::nullopt;
    std::uint64_t checksum = 0;   ///< of the complete bucket
    std::uint64_t quantised = 0;  ///< the share of that which is of codes and scales
  };

  /// What a trainer rank compares with.
  struct Tools {
    const sender::Source& source;
    int rank;
    device::Device& device;
    DigestSums& sums;
    GpuPatches* gpu;  ///< null without a GPU
    device::Memory base_memory;
    device::Await await;
    std::function<void()> progress;
  };

  /// Computes this rank's patches. Until `commit`, the next update has no base. `tools` is null on
  /// a rank without a trainer, and `holds_base` is false if its engine has lost any weights.
  [[nodiscard]] commit::DeltaOffer offer(const plan::RankSchedule& schedule,
                                         const plan::Subset& subset, const Tools* tools,
                                         bool holds_base);
  void commit(commit::Attempt attempt) { base_ = attempt; }

  /// The packed bucket of a patchable op whose source is this rank.
  [[nodiscard]] const Packed& packed(std::size_t op) const { return packed_[op]; }

 private:
  void reserve(const plan::RankSchedule& schedule, const Tools& tools);
  void compare_on_host(const plan::RankSchedule& schedule, const Tools& tools, bool has_base);
  void compare_on_gpu(const plan::RankSchedule& schedule, const Tools& tools, bool has_base);
  /// Calls `visit` with each op that this rank compares, and its `Packed`.
  void for_each_bucket(const plan::RankSchedule& schedule, const Tools& tools, const auto& visit);

  std::optional<commit::Attempt> base_;
  std::optional<plan::Subset> subset_;  // the subset that `copy_` is laid out for
  std::unique_ptr<device::Slot> copy_;
  std::unique_ptr<device::Slot> patches_;
  std::vector<Packed> packed_;
};

/// How many bytes each op sends or receives. An op with fewer than its bucket carries a patch.
/// Throws a Failure if the lengths do not fit the schedule.
[[nodiscard]] std::vector<std::int64_t> transferred_lengths(const plan::RankSchedule& schedule,
                                                            const commit::Lengths& lengths);

}  // namespace weightcast::runtime
