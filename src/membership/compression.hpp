// Zstandard, for manifests and views.
#pragma once

#include "base/bytes.hpp"

namespace weightcast::membership {

[[nodiscard]] Bytes compress(const Bytes& plain);
/// Throws a Failure for bytes that `compress` did not make.
[[nodiscard]] Bytes decompress(const Bytes& compressed);

}  // namespace weightcast::membership
