// The transport over UCX, for buffers in host or GPU memory. UCX is loaded when it is first needed.
//
// After an abort, the ring is leaked only if a sender on the same machine has stopped in the middle
// of a segment. A ring that other GPUs have mapped is freed once they have released it too.
#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "transport/transport.hpp"
#include "weightcast/setup.hpp"

namespace weightcast::transport {

/// Loads and starts UCX, or says why it cannot.
[[nodiscard]] Setup::Ucx describe_ucx();

/// Connects the sorted `members`, this rank among them, which keep their numbers. All give the same
/// `memory`. Making the connector does not load UCX, and using it throws a Failure if nothing can.
[[nodiscard]] std::unique_ptr<Connector> ucx_connector(const std::vector<int>& members, int rank,
                                                       std::optional<int> gpu,
                                                       device::Memory memory);

}  // namespace weightcast::transport
