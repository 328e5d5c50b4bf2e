#include "kernels/scan_pages.hpp"

#include <array>
#include <bit>

#include "kernels/flaws.hpp"

#ifdef __x86_64__
#include <immintrin.h>
#endif

namespace weightcast::kernels {

#ifdef __x86_64__
namespace {

constexpr std::int64_t kVectorBytes = sizeof(__m256i);
/// With half as much, the loop was a fifth slower than a plain read of memory.
constexpr std::int64_t kPrefetchBytes = 8192;

/// The multiplier reads the low half of each 64-bit word, so the keys are laid out in words.
struct WideKeys {
  alignas(kVectorBytes) std::array<std::uint64_t, kLanesPerPage> in_order{};
  alignas(kVectorBytes) std::array<std::uint64_t, kLanesPerPage / 2> even{};
  alignas(kVectorBytes) std::array<std::uint64_t, kLanesPerPage / 2> odd{};
};
constexpr WideKeys kWideKeys = [] {
  WideKeys keys;
  for (std::size_t lane = 0; lane < kLanesPerPage; ++lane) {
    keys.in_order[lane] = (lane % 2 == 0 ? keys.even : keys.odd)[lane / 2] = lane_key(lane);
  }
  return keys;
}();

[[gnu::target("avx2")]] __m256i vector_at(const void* from, std::int64_t index) {
  return _mm256_loadu_si256(static_cast<const __m256i*>(from) + index);
}

// Each of these forms gives the products of one vector of the tensor with its keys.

/// The tensor holds the lanes as they are packed.
struct AsHeld {
  static constexpr std::int64_t kVectorsPerPage = kLanesPerPage * kLaneBytes / kVectorBytes;

  [[gnu::target("avx2")]] static __m256i weigh(__m256i lanes, std::int64_t index) {
    const __m256i even = _mm256_mul_epu32(lanes, vector_at(kWideKeys.even.data(), index));
    const __m256i odd =
        _mm256_mul_epu32(_mm256_srli_epi64(lanes, 32), vector_at(kWideKeys.odd.data(), index));
    return _mm256_add_epi64(even, odd);
  }
};

/// Each pair of float32 rounds to one lane of bfloat16. NaNs round wrongly, but the filter catches
/// them.
struct AsBFloat16 {
  static constexpr std::int64_t kVectorsPerPage = 2 * AsHeld::kVectorsPerPage;

  [[gnu::target("avx2")]] static __m256i weigh(__m256i floats, std::int64_t index) {
    const __m256i is_odd = _mm256_and_si256(_mm256_srli_epi32(floats, 16), _mm256_set1_epi32(1));
    const __m256i rounded =
        _mm256_add_epi32(_mm256_add_epi32(floats, _mm256_set1_epi32(0x7FFF)), is_odd);
    const __m256i upper_halves =
        _mm256_setr_epi64x(0x0706'0302, 0x0F0E'0B0A, 0x0706'0302, 0x0F0E'0B0A);
    return _mm256_mul_epu32(_mm256_shuffle_epi8(rounded, upper_halves),
                            vector_at(kWideKeys.in_order.data(), index));
  }
};

/// `filter` is for the lanes as the tensor holds them.
template <typename Form>
[[gnu::target("avx2")]] std::optional<std::uint64_t> scan_as(LaneFilter filter,
                                                             const std::byte* from,
                                                             std::int64_t first,
                                                             std::int64_t count) {
  const __m256i magnitudes = _mm256_set1_epi32(static_cast<int>(filter.magnitudes));
  const __m256i addend = _mm256_set1_epi32(static_cast<int>(filter.addend));
  __m256i marks = _mm256_setzero_si256();
  std::uint64_t total = 0;
  for (std::int64_t page = first; page < first + count; ++page) {
    __m256i sums = _mm256_setzero_si256();
#pragma GCC unroll 4
    for (std::int64_t line = 0; line < Form::kVectorsPerPage; line += 2) {
      // A prefetch never faults, so it may look past the tensor's end.
      __builtin_prefetch(std::bit_cast<const void*>(std::bit_cast<std::uintptr_t>(from) +
                                                    (line * kVectorBytes) + kPrefetchBytes));
      const __m256i one = vector_at(from, line);
      const __m256i other = vector_at(from, line + 1);
      sums = _mm256_add_epi64(
          sums, _mm256_add_epi64(Form::weigh(one, line), Form::weigh(other, line + 1)));
      marks = _mm256_or_si256(
          marks, _mm256_or_si256(_mm256_add_epi32(_mm256_and_si256(one, magnitudes), addend),
                                 _mm256_add_epi32(_mm256_and_si256(other, magnitudes), addend)));
    }
    const __m128i pair =
        _mm_add_epi64(_mm256_castsi256_si128(sums), _mm256_extracti128_si256(sums, 1));
    const auto sum = _mm_cvtsi128_si64(_mm_add_epi64(pair, _mm_unpackhi_epi64(pair, pair)));
    total += static_cast<std::uint64_t>(sum) * page_key(page * kLanesPerPage);
    from += Form::kVectorsPerPage * kVectorBytes;
  }
  return _mm256_testc_si256(magnitudes, marks) != 0 ? std::optional(total) : std::nullopt;
}

}  // namespace

bool can_scan_pages(const Copy& copy) {
  const bool is_rounded = copy.held == DType::float32 && copy.packed == DType::bfloat16;
  return __builtin_cpu_supports("avx2") && copy.stride[0] == size_of(copy.held) &&
         (copy.held == copy.packed || is_rounded);
}

std::optional<std::uint64_t> scan_pages(const Copy& copy, const std::byte* from, std::int64_t first,
                                        std::int64_t count) {
  if (copy.held == copy.packed) {
    return scan_as<AsHeld>(filter_of(copy), from, first, count);
  }
  // The least float32 that rounds to the limit of the packed elements.
  const Lane limit = copy.kept == DType::float16 ? 0x477F'8000 : 0x7F7F'8000;
  return scan_as<AsBFloat16>(LaneFilter::from(limit, Float32::kSign, 1), from, first, count);
}
#else
bool can_scan_pages(const Copy& /*copy*/) { return false; }

std::optional<std::uint64_t> scan_pages(const Copy& /*copy*/, const std::byte* /*from*/,
                                        std::int64_t /*first*/, std::int64_t /*count*/) {
  return std::nullopt;
}
#endif

}  // namespace weightcast::kernels
