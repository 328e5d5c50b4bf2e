// The real MPI channel and transport, with a host name of the test's choosing and a tap on each.
#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <span>
#include <string>

#include "control/channel.hpp"
#include "weightcast/world.hpp"

namespace weightcast::test {

/// It does not see the single bytes of a handshake.
struct Tap {
  std::string host = "host";
  /// Incoming control messages for which this is true are lost. Set it between updates.
  std::function<bool(const Bytes&)> loses;
  /// Gets the bytes of each transfer that came in over the host transport, as its round completes.
  /// A relay may have passed them on by then. Set it between updates.
  std::function<void(std::span<std::byte>)> damages;

  std::atomic<std::size_t> control_bytes = 0;  ///< sent
  // These two see only the MPI transport.
  std::atomic<std::size_t> transfers = 0;
  std::atomic<std::size_t> largest_transfer = 0;
};

/// All ranks make one together.
[[nodiscard]] World tapped_world(std::shared_ptr<Tap> tap);
[[nodiscard]] std::unique_ptr<control::Channel> fresh_channel();

}  // namespace weightcast::test
