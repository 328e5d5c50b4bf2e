#include "runtime/pipeline/patcher.hpp"

namespace weightcast::runtime {

Patcher::Patcher(Job& job, const plan::RankSchedule& schedule, const commit::Lengths& lengths,
                 const device::Await& await)
    : job_(job),
      schedule_(schedule),
      lengths_(transferred_lengths(schedule, lengths)),
      has_base_(!lengths.empty()),
      await_(await),
      scratch_(job.buffers().scratch, job.device(), await) {}

void Patcher::pack(const plan::BucketOp& op, device::Slot& slot, std::uint64_t& sum,
                   std::uint64_t& /*quantised*/) {
  Deltas::Packed& packed = job_.epoch().deltas.packed(index_of(op));
  slot.pack(table_of_bytes(is_patch(op) ? std::span(packed.patch) : packed.whole));
  sum += packed.checksum;
}

void Patcher::apply(receiver::Target& target, const plan::BucketOp& op, device::Slot& slot,
                    std::uint64_t& sum) {
  patch_.resize(length_of(op));
  slot.unpack(table_of_bytes(patch_), await_);
  const std::vector<BoundCopy> copies = target.bind(op);
  apply_patch(patch_, op, copies, scratch_);
  DigestSums& sums = job_.sums();
  for (std::size_t i = 0; i < copies.size(); ++i) {
    const std::uint64_t key = key_of(op, op.unpacks[i]);
    if (repeats_chunk(op, i)) {
      // A further place for one chunk adds nothing, unless it differs from the one before.
      const std::uint64_t own_key = key + (2 * i);
      sums.add(copies[i], own_key, sum);
      sums.add(copies[i - 1], -own_key, sum);
    } else {
      sums.add(copies[i], key, sum);
    }
  }
  sums.launch();
}

void Patcher::count(commit::RankStats& stats) const {
  stats.dense_bytes = schedule_.dense_bytes;
  for (const plan::BucketOp& op : schedule_.ops) {
    if (!op.patchable || op.packs.empty()) {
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
