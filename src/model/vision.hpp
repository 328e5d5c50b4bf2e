// The vision tower of Qwen3.5.
#pragma once

#include "weightcast/family.hpp"

namespace weightcast::blocks {

/// Every tensor of the tower, on the first stage. `config` is the model's `vision_config`.
[[nodiscard]] Block vision_tower(const Config& config);

}  // namespace weightcast::blocks
