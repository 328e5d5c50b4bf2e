#include "update/pipeline/readiness.hpp"

#include <algorithm>
#include <utility>

#include "plan/links.hpp"

namespace weightcast::update {
namespace {

/// Covers what NCCL takes besides its links' buffers: its kernels and their stacks, and with
/// NCCL_CUMEM_ENABLE=0 the rings and trees that it connects at once.
constexpr std::int64_t kNcclHeadroom = std::int64_t{2} << 30;

/// NCCL allocates past torch's cache, and cannot try again.
void make_room_for_nccl(const Job& job, const plan::Itinerary& itinerary) {
  if (job.crew->connector->memory() == device::Memory::gpu) {
    job.device->make_room(kNcclHeadroom +
                          count_nccl_bytes(job.roster(), itinerary.links, job.rank));
  }
}

/// What the slots of a rank must be ready to pack or unpack.
device::Slot::Needs needs_of_slots(const Job& job, const plan::Itinerary& itinerary) {
  device::Slot::Needs needs;
  for (const plan::Visit& visit : itinerary.visits) {
    needs.copies = std::max({needs.copies, visit.packs.size(), visit.unpacks.size()});
    const auto is_on_host = [&](const plan::Copy& copy) {
      return !job.source->streams() && job.source->device(copy.entry).is_cpu();
    };
    const auto goes_to_host = [&](const plan::Copy& copy) {
      const plan::Index parameter = job.target->entries()[copy.entry].parameter;
      return std::ranges::any_of(job.target->held()[parameter].parameter.runtime,
                                 &at::Tensor::is_cpu);
    };
    // A patch is made and applied on the host, even for GPU tensors.
    const bool is_patched = visit.patchable && !(visit.packs.empty() && visit.unpacks.empty());
    needs.host_tensors |= is_patched || std::ranges::any_of(visit.packs, is_on_host) ||
                          std::ranges::any_of(visit.unpacks, goes_to_host);
  }
  return needs;
}

/// The most digests that a transfer takes. A patch may take two for a copy.
std::size_t count_digests(const Job& job, const plan::Itinerary& itinerary) {
  std::size_t digests = 0;
  for (const plan::Visit& visit : itinerary.visits) {
    digests += visit.packs.size() + (visit.unpacks.size() * (visit.patchable ? 2 : 1));
  }
  for (std::size_t index = 0; index < itinerary.writes.size(); ++index) {
    const Target::Held& held = job.target->held()[index];
    digests += held.lossy ? held.parameter.runtime.size() : 0;
  }
  return digests;
}

/// Returns once the connection is established and these rounds have completed.
void run_rounds(Job& job, protocol::Phase phase, std::vector<transport::Round> rounds,
                Courier& courier) {
  courier.carry(job.wire, phase);
  for (transport::Round& round : rounds) {
    courier.post(std::move(round));
  }
  const Backoff backoff;
  for (courier.check(); !courier.wire_is_idle(); courier.check()) {
    courier.pause(backoff, courier.completed_rounds(), /*awaits_neighbour=*/false);
  }
  courier.note_progress();
  courier.set_down();
}

}  // namespace

void reserve_ring(Job& job, const plan::Itinerary& itinerary) {
  if (!job.wire.ring) {
    job.wire.ring = std::make_shared<Ring>();
  }
  Ring& ring = *job.wire.ring;
  if (ring.slot_bytes >= itinerary.slot_bytes && ring.slots.size() >= itinerary.slots) {
    return;
  }
  const std::size_t slots = std::max<std::size_t>(ring.slots.size(), itinerary.slots);
  const std::int64_t slot_bytes = std::max(ring.slot_bytes, itinerary.slot_bytes);
  ring = {};  // first, to make room
  ring = job.crew->neighbours.any()
             ? make_shared_ring(*job.device, slots, slot_bytes)
             : make_private_ring(*job.device, slots, slot_bytes, job.crew->connector->memory());
}

void reserve_buffers(Job& job, const plan::Itinerary& itinerary) {
  reserve_ring(job, itinerary);
  job.crew->neighbours.publish(*job.wire.ring);
  if (job.gpu()) {
    const device::Slot::Needs needs = needs_of_slots(job, itinerary);
    for (const auto& slot : job.wire.ring->slots) {
      slot->reserve(needs);
    }
    job.sums->reserve(count_digests(job, itinerary));
  }
}

std::unique_ptr<Loans> open_loans(Job& job, const plan::Itinerary& itinerary,
                                  protocol::Attempt attempt) {
  auto loans = std::make_unique<Loans>(job.crew->neighbours, *job.wire.ring, attempt);
  const auto needs = job.gpu() ? needs_of_slots(job, itinerary) : device::Slot::Needs();
  for (const plan::Visit& visit : itinerary.visits) {
    if (visit.lender) {
      loans->map_ring(*visit.lender, *job.device, needs);
    }
  }
  return loans;
}

void open_connection(Job& job, const plan::Itinerary& itinerary, const Bytes& invitation) {
  make_room_for_nccl(job, itinerary);
  job.wire.connection = job.crew->connector->connect(invitation);
}

void reconnect(Job& job, const plan::Itinerary& itinerary, const protocol::Order& order,
               Courier& courier) {
  job.crew->neighbours.forget_rings();
  courier.abort(job.wire);
  reserve_buffers(job, itinerary);
  job.crew->neighbours.meet(order.addresses);
  open_connection(job, itinerary, order.invitation);
  run_rounds(job, order.phase, {}, courier);
}

void shake_hands(Job& job, const plan::Itinerary& itinerary, Courier& courier) {
  if (itinerary.links.empty()) {
    return;
  }
  make_room_for_nccl(job, itinerary);
  // Each transfer of a round has a byte of its own, whose value means nothing.
  std::unique_ptr<device::Slot>& bytes = job.wire.ring->handshake;
  if (!bytes) {
    const device::Memory memory = job.crew->connector->memory();
    bytes = job.device->make_slot(transport::kMaxTransfersPerRound, memory);
    if (memory == device::Memory::host) {
      std::fill_n(bytes->data(), transport::kMaxTransfersPerRound, std::byte{});
    }
  }
  std::vector<transport::Round> rounds;
  for (const std::vector<plan::Link>& links :
       handshake_rounds(itinerary.links, job.rank, transport::kMaxTransfersPerRound)) {
    transport::Round& round = rounds.emplace_back();
    for (const plan::Link& link : links) {
      round.push_back(transfer_over(link, {bytes->data() + round.size(), 1}));
    }
  }
  job.wire.links.insert(itinerary.links.begin(), itinerary.links.end());  // a failure aborts it
  run_rounds(job, protocol::Phase::handshake, std::move(rounds), courier);
}

}  // namespace weightcast::update
