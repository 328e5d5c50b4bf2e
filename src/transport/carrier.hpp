// The two ways to put rounds on a backend of torch.distributed.
#pragma once

#include <c10/core/Device.h>

#include <functional>
#include <memory>
#include <vector>

#include "transport/transport.hpp"

namespace c10d {
class Backend;
}  // namespace c10d

namespace weightcast::transport {

/// Like a Connection, except that one thread makes all calls, and any of them may block.
class Carrier {
 public:
  /// Asks for another `advance`. Safe from any thread.
  using Wake = std::function<void()>;

  /// Gives up on what is in flight, and returns once nothing can touch the buffers.
  virtual ~Carrier() = default;

  virtual void post(Round round) = 0;
  /// Returns how many more rounds have completed.
  [[nodiscard]] virtual std::size_t advance() = 0;
};

/// For a backend like Gloo, which takes host memory and runs many transfers at once. Its errors
/// name peers as `world_ranks` does, unless that is empty.
[[nodiscard]] std::unique_ptr<Carrier> direct_carrier(c10d::Backend& backend,
                                                      const Carrier::Wake& wake,
                                                      std::vector<int> world_ranks);

/// For a backend like HCCL, which takes tensors on `device` and runs transfers in order.
[[nodiscard]] std::unique_ptr<Carrier> staged_carrier(c10d::Backend& backend, c10::Device device,
                                                      Carrier::Wake wake);

}  // namespace weightcast::transport
