// A stand-in for a backend of torch.distributed, since C++ cannot make a real one without Python.
#pragma once

#include <cstdint>

#include "transport/torch.hpp"

namespace weightcast::test {

enum class BackendKind : std::uint8_t {
  host,        ///< like Gloo: operations run side by side, and `wait` blocks
  coalescing,  ///< like a device's: each group of operations starts once the last has finished
  plain,       ///< the same, with one operation in each group
  missing,     ///< its factory throws
};

/// Its ranks meet through the store that it is given, and move bytes by the TCP transport. A send
/// always waits for its receive, so a device's operations in a bad order deadlock.
[[nodiscard]] BackendFactory stand_in_factory(BackendKind kind);

/// One rank's settings for the transport over that stand-in. The CPU plays the device.
[[nodiscard]] transport::TorchGroup stand_in_group(BackendKind kind, const Store& store, int rank,
                                                   int size);

}  // namespace weightcast::test
