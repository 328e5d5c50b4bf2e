// Quantisations that several tests choose from.
#pragma once

#include <array>

#include "plan/encoding.hpp"

namespace weightcast {

/// Those of `fp8-block`, `fp8-block,ue8m0`, `fp8-channel` and `int4`.
inline constexpr std::array<Quantisation, 4> kSlimeQuantisations{{
    {Quantisation::Format::fp8, plan::kFp8Block, Quantisation::Convention::slime},
    {Quantisation::Format::fp8_ue8m0, plan::kFp8Block, Quantisation::Convention::slime},
    {Quantisation::Format::fp8, plan::kChannel, Quantisation::Convention::slime},
    {Quantisation::Format::int4, plan::kInt4Group, Quantisation::Convention::slime},
}};

}  // namespace weightcast
