#include "runtime/pipeline/patch.hpp"

#include <algorithm>
#include <cstring>
#include <utility>
#include <vector>

#include "kernels/patch.hpp"

namespace weightcast::runtime {
namespace {

using Length = std::uint32_t;

/// Takes the next chunk's patch off the front. A length that overruns is cut short.
std::span<const std::byte> take_section(std::span<const std::byte>& patch) {
  if (patch.size() < sizeof(Length)) {
    return {};
  }
  Length length = 0;
  std::memcpy(&length, patch.data(), sizeof length);
  patch = patch.subspan(sizeof length);
  const std::span<const std::byte> section =
      patch.first(std::min<std::size_t>(length, patch.size()));
  patch = patch.subspan(section.size());
  return section;
}

}  // namespace

void HostScratch::reserve(const plan::RankSchedule& schedule) {
  std::int64_t largest = 0;
  std::size_t copies = 0;
  for (const plan::BucketOp& op : schedule.ops) {
    const bool only_relays = op.packs.empty() && op.unpacks.empty();
    if (op.patchable && !only_relays) {
      largest = std::max(largest, op.bytes);
      copies = std::max({copies, op.packs.size(), op.unpacks.size()});
    }
  }
  if (largest > 0) {
    grow_to(largest);
    memory_.slot->reserve({.copies = copies});
  }
}

void HostScratch::grow_to(std::int64_t bytes) {
  if (bytes > memory_.free_bytes) {
    memory_ = {};  // first, to make room
    memory_ = {device_.make_slot(static_cast<std::size_t>(bytes), device::Memory::host), bytes};
  }
}

std::byte* HostScratch::pack(std::span<const BoundCopy> copies, std::int64_t bytes) {
  grow_to(bytes);
  use_slot([&](device::Slot& slot) { slot.pack(table_of(copies)); });
  return memory_.slot->data();
}

void HostScratch::unpack(std::span<const BoundCopy> copies) {
  use_slot([&](device::Slot& slot) { slot.unpack(table_of(copies), await_); });
}

void HostScratch::use_slot(const std::function<void(device::Slot&)>& work) {
  const std::int64_t bytes = std::exchange(memory_.free_bytes, 0);
  work(*memory_.slot);
  await_(*device_.record());
  memory_.free_bytes = bytes;
}

std::optional<std::size_t> make_patch(std::span<const BoundCopy> copies, const std::byte* bucket,
                                      std::byte* base, std::span<std::byte> room) {
  std::size_t written = 0;
  std::optional<std::size_t> needed = 0;  // without the unchanged chunks at the end
  for (const BoundCopy& bound : copies) {
    const kernels::Copy& copy = bound.copy;
    const std::size_t start = written + sizeof(Length);
    const bool has_room = needed && start <= room.size();
    const std::optional<std::size_t> length =
        kernels::make_patch({bucket + copy.offset, bucket + end_of(copy)}, base + copy.offset,
                            copy.packed_size, has_room ? room.subspan(start) : room.first(0));
    if (!length) {
      needed.reset();
    } else if (has_room) {
      const auto section = static_cast<Length>(*length);
      std::memcpy(&room[written], &section, sizeof section);
      written = start + section;
      needed = section > 0 ? written : needed;
    }
  }
  return needed;
}

void apply_patch(std::span<const std::byte> patch, const plan::BucketOp& op,
                 std::span<const BoundCopy> copies, HostScratch& scratch) {
  std::vector<BoundCopy> on_gpu;
  std::vector<std::span<const std::byte>> gpu_sections;
  std::span<const std::byte> section;
  for (std::size_t i = 0; i < copies.size(); ++i) {
    if (!repeats_chunk(op, i)) {
      section = take_section(patch);
    }
    if (copies[i].memory == device::Memory::host) {
      kernels::apply_patch(section, copies[i].copy);
    } else if (!section.empty()) {
      on_gpu.push_back(copies[i]);
      gpu_sections.push_back(section);
    }
  }
  if (on_gpu.empty()) {
    return;
  }
  std::byte* bucket = scratch.pack(on_gpu, end_of(on_gpu.back().copy));
  for (std::size_t i = 0; i < on_gpu.size(); ++i) {
    kernels::apply_patch(gpu_sections[i], as_packed(on_gpu[i].copy, bucket));
  }
  scratch.unpack(on_gpu);
}

device::CopyTable table_of_bytes(std::span<std::byte> bytes) {
  device::CopyTable table;
  if (const auto count = std::ssize(bytes); count > 0) {
    table.host.push_back(
        kernels::make_copy(bytes.data(), {1}, DType::uint8, DType::uint8, {{count}, 0, count, 0}));
  }
  return table;
}

}  // namespace weightcast::runtime
