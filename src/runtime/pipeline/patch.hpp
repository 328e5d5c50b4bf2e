// A bucket that carries only changes. For each chunk in turn it has a 32-bit length, and then a
// patch of that length as in `kernels/patch.hpp`. Chunks past its end have not changed.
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
    std::int64_t free_bytes = 0;  ///< none once a failure may have left kernels at work on it
  };

  HostScratch(Memory& memory, device::Device& device, device::Await await)
      : memory_(memory), device_(device), await_(std::move(await)) {}

  /// Allocates the memory that this rank's patches pass through.
  void reserve(const plan::RankSchedule& schedule);
  /// Returns the bucket once it is whole. It lasts until the next call.
  [[nodiscard]] std::byte* pack(std::span<const BoundCopy> copies, std::int64_t bytes);
  /// Writes that bucket back.
  void unpack(std::span<const BoundCopy> copies);

 private:
  void grow_to(std::int64_t bytes);
  void use_slot(const std::function<void(device::Slot&)>& work);

  Memory& memory_;
  device::Device& device_;
  device::Await await_;
};

/// Brings `base` up to `bucket`. Returns the length of the patch that does so, if it fits in
/// `room`.
[[nodiscard]] std::optional<std::size_t> make_patch(std::span<const BoundCopy> copies,
                                                    const std::byte* bucket, std::byte* base,
                                                    std::span<std::byte> room);

/// `copies` are the visit's unpacks. GPU tensors are patched by way of the host.
void apply_patch(std::span<const std::byte> patch, const plan::BucketOp& op,
                 std::span<const BoundCopy> copies, HostScratch& scratch);

/// Plain bytes, from the start of a slot.
[[nodiscard]] device::CopyTable table_of_bytes(std::span<std::byte> bytes);

}  // namespace weightcast::runtime
