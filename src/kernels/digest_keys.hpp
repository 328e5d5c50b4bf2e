// The arithmetic of a digest, written once for the host and the GPU.
//
// A packed box is read as little-endian 32-bit lanes, in pages of 1 KiB. Its digest is the sum of
// lane * lane_key * page_key, and of a term for its length. A run that holds part of a lane counts
// the rest as zeros, which is why cuts may fall anywhere.
#pragma once

#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>

#include "base/mix.hpp"
#include "kernels/copy.hpp"
#include "kernels/floats.hpp"

namespace weightcast::kernels {

static_assert(std::endian::native == std::endian::little);

using Lane = std::uint32_t;
inline constexpr std::int64_t kLaneBytes = sizeof(Lane);
inline constexpr std::int64_t kLanesPerPage = 256;

/// Odd, and different for each lane of a page. A GPU computes it afresh, so it stays in 32 bits.
WEIGHTCAST_HOST_DEVICE constexpr Lane lane_key(std::uint64_t lane) {
  Lane bits = static_cast<Lane>((lane % kLanesPerPage) + 1) * 0x9E37'79B9U;
  bits = (bits ^ (bits >> 16U)) * 0x85EB'CA6BU;
  bits = (bits ^ (bits >> 13U)) * 0xC2B2'AE35U;
  return (bits ^ (bits >> 16U)) | 1U;
}

/// The key of the page that holds a lane. It is odd, so that it turns no sum into zero.
WEIGHTCAST_HOST_DEVICE constexpr std::uint64_t page_key(std::uint64_t lane) {
  return mix(((lane / kLanesPerPage) + 1) * 0x9E37'79B9'7F4A'7C15) | 1U;
}

/// Where the run starts in its packed box, in bytes.
WEIGHTCAST_HOST_DEVICE inline std::int64_t start_in_box(const Copy& copy) {
  return copy.first * copy.packed_size;
}

/// A term that makes even a run of zeros change the digest. Adjoining runs' terms cancel where they
/// meet.
WEIGHTCAST_HOST_DEVICE inline std::uint64_t length_term(const Copy& copy) {
  const std::int64_t start = start_in_box(copy);
  return mix(start + (copy.count * copy.packed_size)) - mix(start);
}

/// The digest term of a few bytes that start at any byte of the box. They may be padded with zeros.
template <std::size_t Count>
WEIGHTCAST_HOST_DEVICE std::uint64_t weigh(const std::array<Lane, Count>& bytes,
                                           std::uint64_t start) {
  const unsigned shift = 8 * (start % kLaneBytes);
  std::uint64_t total = 0;
  std::uint64_t in_page = 0;
  std::uint64_t window = 0;
  for (std::size_t i = 0; i <= Count; ++i) {
    const std::uint64_t lane = (start / kLaneBytes) + i;
    window = (window >> 32U) | (i < Count ? std::uint64_t{bytes[i]} << shift : 0);
    in_page += std::uint64_t{static_cast<Lane>(window)} * lane_key(lane);
    if (i == Count || (lane + 1) % kLanesPerPage == 0) {
      total += in_page * page_key(lane);
      in_page = 0;
    }
  }
  return total;
}

}  // namespace weightcast::kernels
