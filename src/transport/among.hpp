// A transport that only some ranks are on.
#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "transport/transport.hpp"

namespace weightcast::transport {

using ConnectorFactory = std::function<std::unique_ptr<Connector>(int rank, int size)>;

/// For a rank that is not on the transport. It may post only empty rounds, and makes no unique id.
[[nodiscard]] std::unique_ptr<Connector> null_connector();

/// Connects the sorted `members` by a transport of their own, in which they have other numbers.
/// Any other rank gets the null connector.
[[nodiscard]] std::unique_ptr<Connector> connector_among(std::vector<int> members, int rank,
                                                         const ConnectorFactory& make);

}  // namespace weightcast::transport
