// The matrices that latent attention absorbs, as vllm-ascend derives them.
#pragma once

#include "weightcast/layout.hpp"

namespace weightcast::layouts {

[[nodiscard]] bool is_mla(const Layout& layout);

}  // namespace weightcast::layouts
