#include "runtime/pipeline/wire.hpp"

namespace weightcast::runtime {

void Ring::register_with(transport::Connector& connector) {
  for (const std::unique_ptr<device::Slot>& slot : slots) {
    registrations.push_back(
        connector.register_memory({slot->data(), static_cast<std::size_t>(slot_bytes)}));
  }
}

Ring make_private_ring(device::Device& device, std::size_t slots, std::int64_t slot_bytes,
                       device::Memory memory) {
  Ring ring{.slots = {}, .slot_bytes = slot_bytes};
  while (ring.slots.size() < slots) {
    ring.slots.push_back(device.make_slot(static_cast<std::size_t>(slot_bytes), memory));
  }
  return ring;
}

Ring make_shared_ring(device::Device& device, std::size_t slots, std::int64_t slot_bytes) {
  constexpr std::int64_t kPage = 4096;
  const std::int64_t stride = (slot_bytes + kPage - 1) / kPage * kPage;
  const auto bytes = static_cast<std::size_t>(stride);
  Ring ring{.slots = {}, .slot_bytes = stride, .exported = device.make_export(slots * bytes)};
  const std::shared_ptr<std::byte>& data = ring.exported.data;
  for (std::size_t slot = 0; slot < slots; ++slot) {
    ring.slots.push_back(device.slot_over({data, data.get() + (slot * bytes)}, bytes));
  }
  return ring;
}

void add_fences(Ring& ring, transport::Connector& connector) {
  while (ring.slot_fences.size() < ring.slots.size()) {
    std::unique_ptr<transport::Fence> fence = connector.make_fence();
    if (!fence) {
      return;
    }
    // The host runs up to two turns of the ring ahead of the GPU.
    ring.round_fences.push_back(connector.make_fence());
    ring.round_fences.push_back(connector.make_fence());
    ring.slot_fences.push_back(std::move(fence));
  }
}

transport::Transfer transfer_over(const plan::Link& link, std::span<std::byte> bytes) {
  using Kind = transport::Transfer::Kind;
  if (link.kind == plan::Link::Kind::broadcast) {
    return {Kind::broadcast, link.peer, bytes};
  }
  return {link.kind == plan::Link::Kind::send ? Kind::send : Kind::receive, link.peer, bytes};
}

}  // namespace weightcast::runtime
