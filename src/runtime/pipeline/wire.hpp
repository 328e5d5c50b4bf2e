#pragma once

#include <memory>
#include <span>
#include <vector>

#include "device/device.hpp"
#include "plan/links.hpp"
#include "transport/transport.hpp"

namespace weightcast::runtime {

/// The buffers that a transport borrows.
struct Ring {
  std::vector<std::unique_ptr<device::Slot>> slots;
  std::int64_t slot_bytes = 0;
  device::Export exported = {};  ///< on a rank that has local peers, all the slots in a row
  std::unique_ptr<device::Slot> handshake = {};  ///< the buffer for the phase `handshake`
  /// These are empty unless the transport's stream is joined to the caller's by fences.
  std::vector<std::unique_ptr<transport::Fence>> slot_fences = {};   ///< behind each slot's kernel
  std::vector<std::unique_ptr<transport::Fence>> round_fences = {};  ///< that rounds take in turn
  /// The slots' registrations with the transport. They are declared last, so that they end before
  /// the memory is freed.
  std::vector<std::shared_ptr<void>> registrations = {};

  void register_with(transport::Connector& connector);
};

[[nodiscard]] Ring make_private_ring(device::Device& device, std::size_t slots,
                                     std::int64_t slot_bytes, device::Memory memory);
/// Makes a ring that local peers can map, in the device's own kind of memory.
[[nodiscard]] Ring make_shared_ring(device::Device& device, std::size_t slots,
                                    std::int64_t slot_bytes);

/// Gives the ring its fences, if the transport has any and the ring lacks them.
void add_fences(Ring& ring, transport::Connector& connector);

[[nodiscard]] transport::Transfer transfer_over(const plan::Link& link, std::span<std::byte> bytes);

/// A connection, and the ring that it borrows.
struct Wire {
  std::unique_ptr<transport::Connection> connection;
  std::shared_ptr<Ring> ring;
  plan::Links links = {};  ///< that a handshake has used on this connection

  /// A frozen peer may resume and still access the ring, so the connection takes ownership of it.
  void abort() noexcept {
    if (connection) {
      connection->abort(std::move(ring));
      *this = {};
    }
  }
};

}  // namespace weightcast::runtime
