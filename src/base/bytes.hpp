#pragma once

#include <cstddef>
#include <vector>

namespace weightcast {

using Bytes = std::vector<std::byte>;

}  // namespace weightcast
