#include "kernels/patch.hpp"

#include <algorithm>
#include <bit>
#include <cstring>

#include "kernels/move.hpp"

#ifdef __SSE2__
#include <emmintrin.h>
#endif

namespace weightcast::kernels {
namespace {

constexpr std::size_t kOnlySkips = 255;
constexpr std::size_t kBlockBytes = 64;
/// The branches on each block's changes hide the stream from the processor's own prefetching.
constexpr std::size_t kBytesAhead = 2048;

/// A bit for each byte that differs.
std::uint64_t compare(const std::byte* first, const std::byte* second, std::size_t bytes) {
  std::uint64_t differing = 0;
#ifdef __SSE2__
  if (bytes == kBlockBytes) {
    for (std::size_t at = 0; at < kBlockBytes; at += sizeof(__m128i)) {
      const __m128i equal = _mm_cmpeq_epi8(load<__m128i>(first + at), load<__m128i>(second + at));
      differing |= static_cast<std::uint64_t>(_mm_movemask_epi8(equal)) << at;
    }
    return ~differing;
  }
#endif
  for (std::size_t at = 0; at < bytes; ++at) {
    differing |= static_cast<std::uint64_t>(first[at] != second[at]) << at;
  }
  return differing;
}

template <typename Bits>
std::optional<std::size_t> make_patch_of(std::span<const std::byte> present, std::byte* base,
                                         std::span<std::byte> patch) {
  constexpr std::uint64_t kElementMask = (std::uint64_t{1} << sizeof(Bits)) - 1;
  std::size_t length = 0;
  std::size_t next = 0;  // the element after the last that changed
  for (std::size_t block = 0; block < present.size(); block += kBlockBytes) {
    const std::size_t rest = present.size() - block;
    __builtin_prefetch(base + block + std::min(kBytesAhead, rest));
    for (auto differing = compare(&present[block], base + block, std::min(kBlockBytes, rest));
         differing != 0;) {
      const std::size_t in_block = std::countr_zero(differing) / sizeof(Bits) * sizeof(Bits);
      differing &= ~(kElementMask << in_block);
      const std::size_t at = block + in_block;
      std::size_t gap = (at / sizeof(Bits)) - next;
      next += gap + 1;
      if (length + (gap / kOnlySkips) + 1 + sizeof(Bits) > patch.size()) {
        std::memcpy(base + at, &present[at], present.size() - at);
        return std::nullopt;
      }
      for (; gap >= kOnlySkips; gap -= kOnlySkips) {
        patch[length++] = std::byte{kOnlySkips};
      }
      patch[length++] = static_cast<std::byte>(gap);
      const Bits value = load<Bits>(&present[at]);
      store(&patch[length], value);
      store(base + at, value);
      length += sizeof(Bits);
    }
  }
  return length;
}

template <typename Bits>
void apply_patch_of(std::span<const std::byte> patch, const Copy& copy) {
  const std::int64_t end = copy.first + copy.count;
  // The bounds of the current row, in elements of the box.
  std::int64_t row_begin = 0;
  std::int64_t row_end = 0;
  std::byte* row = nullptr;
  std::int64_t fetched = 0;  // bytes from `row`
  std::int64_t element = copy.first;
  for (std::size_t at = 0; at + sizeof(Bits) < patch.size();) {
    const auto gap = static_cast<std::size_t>(patch[at++]);
    element += static_cast<std::int64_t>(gap);
    if (gap == kOnlySkips) {
      continue;
    }
    if (element >= end) {
      return;
    }
    if (element >= row_end) {
      const Place place = locate(copy, element);
      row = copy.origin + place.bytes;
      row_begin = element;
      row_end = std::min(element + copy.extent[0] - place.column, end);
      fetched = 0;
    }
    const std::int64_t offset = (element++ - row_begin) * copy.stride[0];
    // Scattered stores would each wait for memory, and the digest that follows reads every line.
    const std::int64_t row_bytes =
        rows_are_packed(copy) ? (row_end - row_begin) * copy.stride[0] : 0;
    for (const auto ahead = std::min<std::int64_t>(offset + kBytesAhead, row_bytes);
         fetched < ahead; fetched += kBlockBytes) {
      __builtin_prefetch(row + fetched, 1);
    }
    store(row + offset, load<Bits>(&patch[at]));
    at += sizeof(Bits);
  }
}

auto with_bits(std::size_t element_size, const auto& visit) {
  switch (element_size) {
    case sizeof(std::uint8_t):
      return visit(std::uint8_t{});
    case sizeof(std::uint16_t):
      return visit(std::uint16_t{});
    case sizeof(std::uint32_t):
      return visit(std::uint32_t{});
    default:
      return visit(std::uint64_t{});
  }
}

}  // namespace

std::optional<std::size_t> make_patch(std::span<const std::byte> present, std::byte* base,
                                      std::size_t element_size, std::span<std::byte> patch) {
  return with_bits(element_size,
                   [&](auto bits) { return make_patch_of<decltype(bits)>(present, base, patch); });
}

void apply_patch(std::span<const std::byte> patch, const Copy& copy) {
  with_bits(copy.packed_size, [&](auto bits) { apply_patch_of<decltype(bits)>(patch, copy); });
}

}  // namespace weightcast::kernels
