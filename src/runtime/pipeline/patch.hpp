// Makes and applies the patch for a bucket. For each chunk in turn, the patch has a 32-bit length
// and then that many bytes, as in `kernels/patch.hpp`. Chunks past its end have not changed.
#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <optional>
#include <span>

#include "binding/binding.hpp"

namespace weightcast::runtime {

/// Host memory in which a rank packs a bucket that no transport will see.
class HostScratch {
 public:
  /// Kept from update to update, because freeing pinned memory waits for all work on the GPU.
  struct Memory {
    std::unique_ptr<device::Slot> slot;
    std::int64_t free_bytes = 0;  ///< 0 if a failure may have left kernels using the slot
  };

  HostScratch(Memory& memory, device::Device& device, device::Await await)
      : memory_(memory), device_(device), await_(std::move(await)) {}

  /// Allocates the memory that this rank's patches pass through.
  void reserve(const plan::RankSchedule& schedule);
  /// Packs the copies and waits for them. The returned bucket is valid until the next call.
  [[nodiscard]] std::byte* pack(std::span<const BoundCopy> copies, std::int64_t bytes);
  /// Copies the bucket from `pack` back into the tensors.
  void unpack(std::span<const BoundCopy> copies);

 private:
  void grow_to(std::int64_t bytes);
  void use_slot(const std::function<void(device::Slot&)>& work);

  Memory& memory_;
  device::Device& device_;
  device::Await await_;
};

/// Makes `base` equal to `bucket`. Returns the length of the equivalent patch, if it fits in
/// `room`.
[[nodiscard]] std::optional<std::size_t> make_patch(std::span<const BoundCopy> copies,
                                                    const std::byte* bucket, std::byte* base,
                                                    std::span<std::byte> room);

/// `copies` are the op's unpacks. GPU tensors are patched through host memory.
void apply_patch(std::span<const std::byte> patch, const plan::BucketOp& op,
                 std::span<const BoundCopy> copies, HostScratch& scratch);

/// A table that copies `bytes` unchanged to or from the start of a slot.
[[nodiscard]] device::CopyTable table_of_bytes(std::span<std::byte> bytes);

}  // namespace weightcast::runtime
