// The transfer phase's work on the buckets that deltas can carry.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "runtime/job.hpp"

namespace weightcast::runtime {

class Patcher {
 public:
  Patcher(Job& job, const plan::RankSchedule& schedule, const commit::Lengths& lengths,
          device::Await await);

  /// How many bytes each op sends or receives.
  [[nodiscard]] std::span<const std::int64_t> lengths() const { return lengths_; }
  [[nodiscard]] std::int64_t length_of(const plan::BucketOp& op) const {
    return lengths_[index_of(op)];
  }
  [[nodiscard]] bool is_patch(const plan::BucketOp& op) const { return length_of(op) < op.bytes; }

  /// Like `Packer::pack`, for a patchable op. It fills the slot with the patch or the whole bucket.
  void pack(const plan::BucketOp& op, device::Slot& slot, std::uint64_t& sum,
            std::uint64_t& quantised);
  /// Applies the patch, and adds the digest of the patched tensors to `sum`. The checksum therefore
  /// also detects a wrong base.
  void apply(receiver::Target& target, const plan::BucketOp& op, device::Slot& slot,
             std::uint64_t& sum);

  /// Counts this rank's patches, and the bytes that it sent whole.
  void count(commit::RankStats& stats) const;

 private:
  [[nodiscard]] std::size_t index_of(const plan::BucketOp& op) const {
    return &op - schedule_.ops.data();
  }
  /// Patches the runs that are on a GPU, and returns the patch as the host has it, if any is not.
  kernels::Patch fetch(device::Slot& slot, std::uint32_t length, std::span<const BoundCopy> copies,
                       std::span<const kernels::PatchRun> runs);

  Job& job_;
  const plan::RankSchedule& schedule_;
  std::vector<std::int64_t> lengths_;
  bool has_base_;
  device::Await await_;
  GpuPatches* gpu_;                        // null without a GPU
  std::vector<kernels::PatchWord> patch_;  // for tensors on the host
};

}  // namespace weightcast::runtime
