#include "runtime/pipeline/tensor_slots.hpp"

namespace weightcast::runtime {

TensorSlots::TensorSlots(Job& job) : job_(job) {}

TensorSlots::~TensorSlots() { job_.progress().release_wire(); }

std::unique_ptr<device::Slot> TensorSlots::find(const plan::BucketOp& op) const {
  // A relay needs the bucket as it arrived, and post-processing may change the tensor before that.
  if (op.patchable || !op.readers.empty() || op.first_round != op.last_round ||
      op.packs.size() + op.unpacks.size() != 1) {
    return nullptr;
  }
  const std::optional<BoundCopy> bound = op.packs.empty() ? destination_of(op) : source_of(op);
  if (!bound || bound->memory != device::Memory::host || bound->temporary ||
      bound->copy.offset != 0 || end_of(bound->copy) != op.bytes) {
    return nullptr;
  }
  std::byte* run = kernels::contiguous_run(bound->copy);
  return run == nullptr ? nullptr : host_->slot_over({std::shared_ptr<void>(), run}, op.bytes);
}

std::optional<BoundCopy> TensorSlots::source_of(const plan::BucketOp& op) const {
  const plan::Copy& copy = op.packs.front();
  const sender::Source& source = job_.sender()->source;
  // The transport reads the run after its digest is taken, so only a checksum would detect a change
  // in between.
  if (!job_.options().checksums || copy.quantised || !source.is_read_in_place(copy.entry)) {
    return std::nullopt;
  }
  return source.bind(copy);
}

std::optional<BoundCopy> TensorSlots::destination_of(const plan::BucketOp& op) const {
  const receiver::Target& target = job_.receiver()->target;
  const receiver::Target::Entry& entry = target.entries()[op.unpacks.front().entry];
  // The receive is posted now. A parameter is restored only when its first bucket has arrived.
  if (!target.held()[entry.parameter].scratch) {
    return std::nullopt;
  }
  return target.bind(op).front();
}

}  // namespace weightcast::runtime
