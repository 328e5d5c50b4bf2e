#include "runtime/pipeline/patcher.hpp"

#include "kernels/patch.hpp"

namespace weightcast::runtime {
namespace {

/// Rows that copy `bytes` unchanged to or from the start of a slot.
std::vector<kernels::Copy> rows_of_bytes(std::span<std::byte> bytes) {
  const auto count = std::ssize(bytes);
  if (count == 0) {
    return {};
  }
  return {
      kernels::make_copy(bytes.data(), {1}, DType::uint8, DType::uint8, {{count}, 0, count, 0})};
}

}  // namespace

Patcher::Patcher(Job& job, const plan::RankSchedule& schedule, const commit::Lengths& lengths,
                 device::Await await)
    : job_(job),
      schedule_(schedule),
      lengths_(transferred_lengths(schedule, lengths)),
      has_base_(!lengths.empty()),
      await_(std::move(await)),
      gpu_(job.buffers().gpu_patches.get()) {}

void Patcher::pack(const plan::BucketOp& op, device::Slot& slot, std::uint64_t& sum,
                   std::uint64_t& quantised) {
  const Deltas::Packed& packed = job_.epoch().deltas.packed(index_of(op));
  const std::span<std::byte> bytes = is_patch(op) ? packed.patch.value() : packed.whole;
  device::CopyTable table;
  const bool is_base_on_gpu = !is_patch(op) && job_.options().delta_base_on_gpu;
  if (gpu_ != nullptr &&
      (is_base_on_gpu || job_.epoch().connector->memory() == device::Memory::gpu)) {
    table.gpu = rows_of_bytes(gpu_->upload(bytes));
  } else {
    table.host = rows_of_bytes(bytes);
  }
  slot.pack(table);
  sum += packed.checksum;
  quantised += packed.quantised;
}

void Patcher::apply(receiver::Target& target, const plan::BucketOp& op, device::Slot& slot,
                    std::uint64_t& sum) {
  const std::vector<BoundCopy> copies = target.bind(op);
  std::vector<kernels::Copy> all;
  all.reserve(copies.size());
  for (const BoundCopy& bound : copies) {
    all.push_back(bound.copy);
  }
  const std::vector<kernels::PatchRun> runs = kernels::number_tiles(all);
  const kernels::Patch patch = fetch(slot, length_of(op), copies, runs);

  // Each destination is digested, since each may have had another base.
  std::vector<std::uint64_t> digests(copies.size());
  for (std::size_t i = 0; i < copies.size(); ++i) {
    if (copies[i].memory == device::Memory::host) {
      digests[i] = kernels::apply_patch(patch, runs[i]);
    }
  }
  std::vector<DigestSums::Share> shares = target.note_arrival(op, &sum);
  for (std::size_t i = 0; i < copies.size(); ++i) {
    if (repeats_chunk(op, i)) {
      // A second destination of one chunk adds its difference from the first, which is normally
      // zero.
      const std::uint64_t key = key_of(op, op.unpacks[i]) + (2 * i);
      shares.push_back({i, key, &sum});
      shares.push_back({i - 1, -key, &sum});
    }
  }
  std::erase_if(shares, [&](const DigestSums::Share& share) {
    const bool is_on_host = copies[share.copy].memory == device::Memory::host;
    *share.sum += is_on_host ? share.key * digests[share.copy] : 0;
    return is_on_host;
  });
  job_.sums().add(copies, shares);
}

kernels::Patch Patcher::fetch(device::Slot& slot, std::uint32_t length,
                              std::span<const BoundCopy> copies,
                              std::span<const kernels::PatchRun> runs) {
  std::vector<kernels::PatchRun> on_gpu;
  for (std::size_t i = 0; i < copies.size(); ++i) {
    if (copies[i].memory == device::Memory::gpu) {
      on_gpu.push_back(runs[i]);
    }
  }
  device::CopyTable table;
  if (on_gpu.size() < runs.size()) {
    patch_.resize(kernels::patch_words(length));
    table.host = rows_of_bytes(std::as_writable_bytes(std::span(patch_)).first(length));
  }
  if (!on_gpu.empty()) {
    table.gpu = rows_of_bytes(gpu_->inbox(length));
  }
  slot.unpack(table, await_);
  const std::uint32_t tiles = kernels::count_tiles(runs);
  if (!table.gpu.empty()) {
    gpu_->apply(length, tiles, on_gpu);
  }
  return {patch_.data(), length, tiles};
}

void Patcher::count(commit::RankStats& stats) const {
  stats.dense_bytes = schedule_.dense_bytes;
  for (const plan::BucketOp& op : schedule_.ops) {
    if (!is_compared(op)) {
      continue;
    }
    if (is_patch(op)) {
      ++stats.patches;
    } else {
      (has_base_ ? stats.dense_bytes[DenseCause::many_changes] : stats.baseless_bytes) +=
          op.payload;
    }
  }
}

}  // namespace weightcast::runtime
