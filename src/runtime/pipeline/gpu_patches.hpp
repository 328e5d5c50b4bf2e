// Makes and applies patches on a rank's GPU, in the order of the current stream.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>

#include "binding/digest_sums.hpp"
#include "kernels/patch_grid.hpp"

namespace weightcast::runtime {

/// Whether this rank is the source of a bucket that may go as a patch.
[[nodiscard]] inline bool is_compared(const plan::BucketOp& op) {
  return op.patchable && !op.packs.empty();
}

/// Its scratch memory is kept from update to update, because freeing waits for all of a GPU's work.
class GpuPatches {
 public:
  /// Pinned memory that receives a patch.
  struct Room {
    std::span<std::byte> bytes;
    std::uint32_t* length;  ///< exceeds `bytes` if the patch does not fit
  };

  /// `device` and `sums` outlive it.
  GpuPatches(int gpu, device::Device& device, DigestSums& sums)
      : gpu_(gpu), device_(device), sums_(sums) {}

  /// Begins an update, and allocates all that the calls below need for it.
  void reserve(const plan::RankSchedule& schedule, const device::Await& await);

  /// An idle slot to pack a bucket into. It waits only if the GPU is two buckets behind.
  [[nodiscard]] device::Slot& next_bucket(const device::Await& await);
  /// Makes `base` equal to that bucket, whose runs are `copies`, and writes the patch that would do
  /// the same to `room`, unless that is null.
  void compare(device::Slot& bucket, std::span<const kernels::Copy> copies,
               std::span<std::byte> base, const Room* room);

  /// Copies a patch or a base into GPU memory, where it stays until the next call.
  [[nodiscard]] std::span<std::byte> upload(std::span<const std::byte> bytes) const;

  /// The GPU memory from which `apply` reads a patch.
  [[nodiscard]] std::span<std::byte> inbox(std::size_t length) const {
    return {scratch_.slot->data(), length};
  }
  /// `tiles` counts the whole bucket's.
  void apply(std::uint32_t length, std::uint32_t tiles, std::span<const kernels::PatchRun> runs);

 private:
  struct Buffer {
    std::unique_ptr<device::Slot> slot;
    std::size_t bytes = 0;
  };

  void grow(Buffer& buffer, std::size_t bytes);
  [[nodiscard]] kernels::TileGrid grid_over(std::span<const kernels::PatchRun> runs);

  int gpu_;
  device::Device& device_;
  DigestSums& sums_;
  std::array<Buffer, 2> buckets_;  // a source packs into them by turns
  std::size_t turn_ = 0;
  Buffer scratch_;
  std::unique_ptr<device::Event> last_work_;
};

}  // namespace weightcast::runtime
