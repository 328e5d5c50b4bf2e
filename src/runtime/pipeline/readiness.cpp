#include "runtime/pipeline/readiness.hpp"

#include <algorithm>
#include <utility>

#include "membership/compression.hpp"
#include "plan/links.hpp"

namespace weightcast::runtime {
namespace {

/// Covers what NCCL takes besides its links' buffers: its kernels and their stacks, and with
/// NCCL_CUMEM_ENABLE=0 the rings and trees that it connects at once.
constexpr std::int64_t kNcclHeadroom = std::int64_t{2} << 30;

/// NCCL does not allocate through torch's cache, and it does not retry a failed allocation.
void make_room_for_nccl(const Job& job, const plan::RankSchedule& schedule) {
  if (job.transport() == Transport::nccl &&
      job.epoch().roster.sharing().uses_transport(job.rank())) {
    job.device().make_room(kNcclHeadroom +
                           count_nccl_bytes(job.epoch().roster, schedule.links, job.rank()));
  }
}

/// What the slots of a rank must be ready to pack or unpack.
device::Slot::Needs needs_of_slots(const Job& job, const plan::RankSchedule& schedule) {
  device::Slot::Needs needs;
  for (const plan::BucketOp& op : schedule.ops) {
    needs.copies = std::max({needs.copies, op.packs.size(), op.unpacks.size()});
    const auto is_on_host = [&](const plan::Copy& copy) {
      return !job.sender()->source.streams() && job.sender()->source.device(copy.entry).is_cpu();
    };
    const auto goes_to_host = [&](const plan::Copy& copy) {
      const receiver::Target& target = job.receiver()->target;
      return target.lands_on_host(target.entries()[copy.entry].parameter);
    };
    // A patchable bucket is filled from its base, not from the shards.
    needs.host_tensors |= (!op.patchable && std::ranges::any_of(op.packs, is_on_host)) ||
                          std::ranges::any_of(op.unpacks, goes_to_host);
  }
  return needs;
}

/// The most digests that a transfer takes. A patch has a table of its own, which counts as one for
/// each copy, and takes a digest of each destination.
std::size_t count_digests(const Job& job, const plan::RankSchedule& schedule) {
  std::size_t digests = 0;
  for (const plan::BucketOp& op : schedule.ops) {
    digests +=
        (op.packs.size() * (op.patchable ? 2 : 1)) + (op.unpacks.size() * (op.patchable ? 3 : 1));
  }
  for (std::size_t index = 0; index < schedule.writes.size(); ++index) {
    const receiver::Target::Held& held = job.receiver()->target.held()[index];
    digests += held.lossy || held.watched ? held.parameter.runtime.size() : 0;
  }
  return digests;
}

/// Returns once the connection is established and these rounds have completed.
void run_rounds(Job& job, commit::Phase phase, std::vector<transport::Round> rounds,
                ProgressThread& progress) {
  progress.drive(job.buffers().wire, phase);
  for (transport::Round& round : rounds) {
    progress.post(std::move(round));
  }
  const Backoff backoff;
  for (progress.check(); !progress.wire_is_idle(); progress.check()) {
    progress.pause(backoff, progress.completed_rounds(), Awaited::wire);
  }
  progress.note_progress();
  progress.release_wire();
}

}  // namespace

void reserve_ring(Job& job, const plan::RankSchedule& schedule) {
  if (!job.buffers().wire.ring) {
    job.buffers().wire.ring = std::make_shared<Ring>();
  }
  Ring& ring = *job.buffers().wire.ring;
  if (ring.slot_bytes >= schedule.slot_bytes && ring.slots.size() >= schedule.slots) {
    return;
  }
  const std::size_t slots = std::max<std::size_t>(ring.slots.size(), schedule.slots);
  const std::int64_t slot_bytes = std::max(ring.slot_bytes, schedule.slot_bytes);
  ring.registrations.clear();
  ring = {};  // first, to make room
  transport::Connector& connector = *job.epoch().connector;
  Ring larger = job.epoch().local_peers.any()
                    ? make_shared_ring(job.device(), slots, slot_bytes)
                    : make_private_ring(job.device(), slots, slot_bytes, connector.memory());
  larger.register_with(connector);
  ring = std::move(larger);
}

void reserve_buffers(Job& job, const plan::RankSchedule& schedule) {
  reserve_ring(job, schedule);
  job.epoch().local_peers.publish(*job.buffers().wire.ring);
  // A staged engine may be generating on the caller's stream, which must not wait for a peer.
  if (job.options().mode == Mode::in_place) {
    add_fences(*job.buffers().wire.ring, *job.epoch().connector);
  }
  if (job.gpu()) {
    const device::Slot::Needs needs = needs_of_slots(job, schedule);
    for (const auto& slot : job.buffers().wire.ring->slots) {
      slot->reserve(needs);
    }
    job.sums().reserve(count_digests(job, schedule));
  }
}

std::unique_ptr<SlotLeases> open_leases(Job& job, const plan::RankSchedule& schedule,
                                        commit::Attempt attempt) {
  auto leases =
      std::make_unique<SlotLeases>(job.epoch().local_peers, *job.buffers().wire.ring, attempt);
  const auto needs = job.gpu() ? needs_of_slots(job, schedule) : device::Slot::Needs();
  for (const plan::BucketOp& op : schedule.ops) {
    if (op.lender) {
      leases->map_ring(*op.lender, job.device(), needs);
    }
  }
  return leases;
}

void connect(Job& job, const plan::RankSchedule& schedule, const commit::Connect& order,
             ProgressThread& progress) {
  job.epoch().local_peers.connect(order.addresses);
  make_room_for_nccl(job, schedule);
  if (!order.transport_addresses.empty()) {
    job.epoch().connector->learn_addresses(
        decode<std::map<int, Bytes>>(membership::decompress(order.transport_addresses)));
  }
  job.buffers().wire.connection = job.epoch().connector->connect(order.unique_id);
  run_rounds(job, commit::Phase::connect, {}, progress);
}

void shake_hands(Job& job, const plan::RankSchedule& schedule, ProgressThread& progress) {
  if (schedule.links.empty()) {
    return;
  }
  make_room_for_nccl(job, schedule);
  // Each transfer of a round has a byte of its own, whose value means nothing.
  std::unique_ptr<device::Slot>& bytes = job.buffers().wire.ring->handshake;
  if (!bytes) {
    const device::Memory memory = job.epoch().connector->memory();
    bytes = job.device().make_slot(transport::kMaxTransfersPerRound, memory);
    if (memory == device::Memory::host) {
      std::fill_n(bytes->data(), transport::kMaxTransfersPerRound, std::byte{});
    }
    job.buffers().wire.ring->registrations.push_back(
        job.epoch().connector->register_memory({bytes->data(), transport::kMaxTransfersPerRound}));
  }
  std::vector<transport::Round> rounds;
  for (const std::vector<plan::Link>& links :
       handshake_rounds(schedule.links, job.rank(), transport::kMaxTransfersPerRound)) {
    transport::Round& round = rounds.emplace_back();
    for (const plan::Link& link : links) {
      round.push_back(transfer_over(link, {bytes->data() + round.size(), 1}));
    }
  }
  job.buffers().wire.links.insert(schedule.links.begin(),
                                  schedule.links.end());  // a failure aborts it
  run_rounds(job, commit::Phase::handshake, std::move(rounds), progress);
}

}  // namespace weightcast::runtime
