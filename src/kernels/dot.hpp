// The inner loop of a digest on the host: lanes within one page, times their keys.
#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/digest_keys.hpp"
#include "kernels/flaws.hpp"

namespace weightcast::kernels {

struct Lanes {
  const std::byte* bytes;
  const Lane* keys;
  std::int64_t count;
  const std::byte* later;  ///< bytes to prefetch, as many as `bytes` has
};

/// Unless `to` is null, it also copies the lanes there. Other threads may read streamed stores only
/// after `finish_streaming`: a release does not order them.
[[nodiscard]] std::uint64_t dot(const Lanes& lanes, std::byte* to, Stores stores);
void finish_streaming();

/// Gathers the marks of all lanes that it is given.
struct Marking {
  LaneFilter filter;
  Lane marks = 0;
};
[[nodiscard]] std::uint64_t dot_and_mark(const Lanes& lanes, Marking& marking);

}  // namespace weightcast::kernels
