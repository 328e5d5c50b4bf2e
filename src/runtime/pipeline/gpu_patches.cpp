#include "runtime/pipeline/gpu_patches.hpp"

#include <algorithm>

#include "device/patch_calls.hpp"
#include "kernels/patch.hpp"

namespace weightcast::runtime {
namespace {

class SlotIsIdle final : public device::Event {
 public:
  explicit SlotIsIdle(device::Slot& slot) : slot_(slot) {}
  bool done() override { return slot_.idle(); }

 private:
  device::Slot& slot_;
};

}  // namespace

void GpuPatches::reserve(const plan::RankSchedule& schedule, const device::Await& await) {
  if (last_work_) {
    await(*last_work_);  // a failed update may have left work, on another stream
  }
  std::size_t bucket_bytes = 0;
  std::size_t scratch_bytes = 0;
  std::size_t copies = 0;
  for (const plan::BucketOp& op : schedule.ops) {
    if (is_compared(op)) {
      const std::size_t most_tiles = (op.bytes / kernels::kPatchTileBytes) + op.packs.size();
      bucket_bytes = std::max<std::size_t>(bucket_bytes, op.bytes + kRunAlignment);
      scratch_bytes =
          std::max(scratch_bytes, kernels::CodeScratch::bytes_for(op.bytes, most_tiles));
      copies = std::max(copies, op.packs.size());
    } else if (op.patchable && !op.unpacks.empty()) {
      scratch_bytes =
          std::max(scratch_bytes, kernels::patch_words(op.bytes) * sizeof(kernels::PatchWord));
    }
  }
  grow(scratch_, scratch_bytes);
  for (Buffer& bucket : buckets_) {
    grow(bucket, bucket_bytes);
    if (bucket.slot) {
      bucket.slot->reserve({.copies = copies});
    }
  }
}

device::Slot& GpuPatches::next_bucket(const device::Await& await) {
  device::Slot& bucket = *buckets_.at(turn_++ % buckets_.size()).slot;
  SlotIsIdle idle(bucket);
  await(idle);
  return bucket;
}

void GpuPatches::compare(device::Slot& bucket, std::span<const kernels::Copy> copies,
                         std::span<std::byte> base, const Room* room) {
  if (room == nullptr) {
    device::enqueue_copy(gpu_, base.data(), {bucket.data(), base.size()});
  } else {
    const kernels::TileGrid grid = grid_over(kernels::number_tiles(copies));
    const auto codes = kernels::CodeScratch::in(scratch_.slot->data(), grid.blocks);
    const auto room_bytes = static_cast<std::uint32_t>(room->bytes.size());
    device::enqueue_patching(gpu_, {grid, bucket.data(), base.data(), codes},
                             {grid, codes, room->bytes.data(), room_bytes, room->length});
  }
  last_work_ = device_.record();
}

std::span<std::byte> GpuPatches::upload(std::span<const std::byte> bytes) const {
  if (!bytes.empty()) {
    device::enqueue_copy(gpu_, scratch_.slot->data(), bytes);
  }
  return inbox(bytes.size());
}

void GpuPatches::apply(std::uint32_t length, std::uint32_t tiles,
                       std::span<const kernels::PatchRun> runs) {
  const auto* words = reinterpret_cast<const kernels::PatchWord*>(scratch_.slot->data());
  device::enqueue_patching(gpu_, {grid_over(runs), {words, length, tiles}});
  last_work_ = device_.record();
}

void GpuPatches::grow(Buffer& buffer, std::size_t bytes) {
  if (bytes > buffer.bytes) {
    buffer = {};  // first, to make room
    buffer = {device_.make_slot(bytes, device::Memory::gpu), bytes};
  }
}

kernels::TileGrid GpuPatches::grid_over(std::span<const kernels::PatchRun> runs) {
  return kernels::TileGrid::over(runs, [&](auto rows) { return sums_.gpu_table(rows); });
}

}  // namespace weightcast::runtime
