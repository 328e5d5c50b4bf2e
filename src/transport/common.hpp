// What the transports share.
#pragma once

#include <memory>

#include "transport/transport.hpp"

namespace weightcast::transport {

/// Drops a round's empty transfers, and throws a Failure if it is beyond the contract's limits.
[[nodiscard]] Round admit(Round round);

/// A broadcast as a chain from its root: what `rank` receives and sends, given its neighbours.
[[nodiscard]] Round link_of_chain(const Transfer& broadcast, int previous, int rank, int next);

/// For memory that a peer or a kernel may still touch. It is not freed even as the process exits.
void keep_for_ever(std::shared_ptr<void> owner);

}  // namespace weightcast::transport
