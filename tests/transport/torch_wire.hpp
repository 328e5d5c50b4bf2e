#pragma once

#include <memory>

#include "transport/transport.hpp"

namespace weightcast::test {

/// Over Gloo, among all ranks. With WEIGHTCAST_TEST_DEVICE_DOUBLE set to `coalescing` or `plain`,
/// it takes the path for a device's backend instead, over that kind of double.
[[nodiscard]] std::unique_ptr<transport::Connector> torch_connector(int rank, int size);

}  // namespace weightcast::test
