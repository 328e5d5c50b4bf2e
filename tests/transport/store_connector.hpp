#pragma once

#include <memory>
#include <vector>

#include "transport/transport.hpp"

namespace weightcast::test {

/// The TCP transport among `members`. If WEIGHTCAST_TEST_BACKEND is `host`, `coalescing` or
/// `plain`, it is the transport over that kind of stand-in backend instead. All ranks make their
/// first call together.
[[nodiscard]] std::unique_ptr<transport::Connector> store_connector(
    const std::vector<int>& members);

}  // namespace weightcast::test
