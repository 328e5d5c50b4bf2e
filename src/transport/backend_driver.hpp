// Puts rounds on a backend of torch.distributed, one round at a time.
#pragma once

#include <c10/core/Device.h>

#include <functional>
#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "transport/transport.hpp"

namespace weightcast::transport {

/// Waits for one operation of the backend, and throws if it fails or the connection is closed.
using AwaitWork = std::function<void(const c10::intrusive_ptr<c10d::Work>&)>;

/// For a backend like Gloo, which takes host memory. A broadcast becomes a chain of sends, because
/// nothing can release Gloo's own broadcast from a frozen peer.
void run_on_host(c10d::Backend& backend, const Round& round, const AwaitWork& await);

/// For a backend like HCCL, which takes tensors on `device` and runs its operations in order.
void run_on_device(c10d::Backend& backend, c10::Device device, Round round, const AwaitWork& await);

}  // namespace weightcast::transport
