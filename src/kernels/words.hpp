// What the kernels share: wide accesses, division by a constant, and results that blocks add to.
#pragma once

#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>

#include "base/limits.hpp"
#include "kernels/block.hpp"
#include "kernels/digest_keys.hpp"

// Says how many times nvcc must unroll the loop that follows. An array stays in registers only if
// the loops that index it are unrolled in full.
#ifdef __CUDA_ARCH__
#define WEIGHTCAST_PRAGMA(text) _Pragma(#text)
#define WEIGHTCAST_UNROLL_BY(times) WEIGHTCAST_PRAGMA(unroll(times))
#else
#define WEIGHTCAST_UNROLL_BY(times)
#endif

namespace weightcast::kernels {

/// Adjacent bytes that a thread holds in registers, and moves with the widest accesses.
template <std::size_t Bytes>
struct alignas(Bytes < kRunAlignment ? Bytes : kRunAlignment) [[gnu::may_alias]] Vector {
  std::array<Lane, Bytes / kLaneBytes> lanes;

  /// The index must be known to the compiler, since registers cannot be indexed.
  template <typename Bits>
  [[nodiscard]] WEIGHTCAST_HOST_DEVICE Bits get(std::size_t index) const {
    const std::size_t at = index * sizeof(Bits);
    if constexpr (sizeof(Bits) > kLaneBytes) {
      return lanes[at / kLaneBytes] | (Bits{lanes[(at / kLaneBytes) + 1]} << 32U);
    } else {
      return static_cast<Bits>(lanes[at / kLaneBytes] >> (8 * (at % kLaneBytes)));
    }
  }

  /// Sets an element that is still zero.
  template <typename Bits>
  WEIGHTCAST_HOST_DEVICE void set(std::size_t index, Bits bits) {
    const std::size_t at = index * sizeof(Bits);
    lanes[at / kLaneBytes] |= static_cast<Lane>(bits) << (8 * (at % kLaneBytes));
    if constexpr (sizeof(Bits) > kLaneBytes) {
      lanes[(at / kLaneBytes) + 1] = static_cast<Lane>(bits >> 32U);
    }
  }
};

/// The unit in which kernels read and write a bucket.
using Word = Vector<kRunAlignment>;

/// Unlike `load` and `store`, these two need aligned addresses on the host too.
template <typename T>
WEIGHTCAST_HOST_DEVICE T load_aligned(const std::byte* from) {
  return *reinterpret_cast<const T*>(from);
}

template <typename T>
WEIGHTCAST_HOST_DEVICE void store_aligned(std::byte* to, T value) {
  *reinterpret_cast<T*>(to) = value;
}

/// Divides by multiplying, since a GPU has no instruction for it. Both numbers are below 2^31.
struct Divisor {
  std::uint32_t value;
  std::uint32_t multiplier;
  std::uint32_t shift;

  static constexpr Divisor of(std::uint32_t value) {
    const auto shift = static_cast<std::uint32_t>(31 + std::bit_width(value - 1));
    const std::uint64_t multiplier = ((std::uint64_t{1} << shift) + value - 1) / value;
    return {value, static_cast<std::uint32_t>(multiplier), shift};
  }

  [[nodiscard]] WEIGHTCAST_HOST_DEVICE std::uint32_t divide(std::uint32_t number) const {
    return static_cast<std::uint32_t>((std::uint64_t{number} * multiplier) >> shift);
  }
};

/// Adds the terms of all of a block's threads to `sum`, with one atomic addition.
WEIGHTCAST_HOST_DEVICE inline void add_to(std::uint64_t* sum, PerThread<std::uint64_t>& terms) {
  Block::all_reduce<kThreadsPerBlock>(terms,
                                      [](std::uint64_t a, std::uint64_t b) { return a + b; });
  Block::each_thread([&](unsigned thread) {
    if (thread == 0) {
#ifdef __CUDA_ARCH__
      atomicAdd(reinterpret_cast<unsigned long long*>(sum), terms[thread]);
#else
      *sum += terms[thread];
#endif
    }
  });
}

/// Skips the atomic write if the flaws are already known. Flaws are either rare or everywhere, so
/// this avoids nearly all such writes.
WEIGHTCAST_HOST_DEVICE inline void note_flaws(Flaws& known, Flaws found) {
  if ((found & ~known) != 0) {
#ifdef __CUDA_ARCH__
    atomicOr(&known, found);
#else
    known |= found;
#endif
  }
}

}  // namespace weightcast::kernels
