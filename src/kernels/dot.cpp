#include "kernels/dot.hpp"

#include <bit>

#include "kernels/move.hpp"

#ifdef __x86_64__
#include <immintrin.h>
#endif

namespace weightcast::kernels {
namespace {

/// From lane `first` on. `to` and `marking` may be null.
std::uint64_t dot_plainly(const Lanes& lanes, std::byte* to, Marking* marking, std::int64_t first) {
  std::uint64_t sum = 0;
  for (std::int64_t i = first; i < lanes.count; ++i) {
    const Lane lane = load<Lane>(lanes.bytes + (i * kLaneBytes));
    sum += std::uint64_t{lane} * lanes.keys[i];
    if (to != nullptr) {
      store(to + (i * kLaneBytes), lane);
    }
    if (marking != nullptr) {
      marking->marks |= marking->filter.mark(lane);
    }
  }
  return sum;
}

#ifdef __x86_64__
/// Multiplies the even lanes and the odd ones where they lie. Compilers would widen them first.
template <bool Marks>
[[gnu::target("avx2")]] std::uint64_t dot_avx2(const Lanes& lanes, std::byte* to, Stores stores,
                                               Marking* marking) {
  constexpr std::int64_t kLanesPerVector = sizeof(__m256i) / kLaneBytes;
  const auto [bytes, keys, count, later] = lanes;
  const bool can_stream =
      stores == Stores::streamed && std::bit_cast<std::uintptr_t>(to) % sizeof(__m128i) == 0;
  const LaneFilter filter = Marks ? marking->filter : LaneFilter();
  const __m256i magnitudes = _mm256_set1_epi32(static_cast<int>(filter.magnitudes));
  const __m256i addend = _mm256_set1_epi32(static_cast<int>(filter.addend));
  __m256i marks = _mm256_setzero_si256();
  __m256i sums = _mm256_setzero_si256();
  std::int64_t i = 0;
  for (; i + kLanesPerVector <= count; i += kLanesPerVector) {
    const std::int64_t at = i * kLaneBytes;
    __builtin_prefetch(later + at);
    const __m256i value = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(bytes + at));
    const __m256i key = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(keys + i));
    const __m256i odd = _mm256_mul_epu32(_mm256_srli_epi64(value, 32), _mm256_srli_epi64(key, 32));
    sums = _mm256_add_epi64(sums, _mm256_add_epi64(_mm256_mul_epu32(value, key), odd));
    if constexpr (Marks) {
      marks = _mm256_or_si256(marks, _mm256_add_epi32(_mm256_and_si256(value, magnitudes), addend));
    } else if (to != nullptr && can_stream) {
      auto* halves = reinterpret_cast<__m128i*>(to + at);
      _mm_stream_si128(halves, _mm256_castsi256_si128(value));
      _mm_stream_si128(halves + 1, _mm256_extracti128_si256(value, 1));
    } else if (to != nullptr) {
      _mm256_storeu_si256(reinterpret_cast<__m256i*>(to + at), value);
    }
  }
  if (Marks && _mm256_testc_si256(magnitudes, marks) == 0) {
    marking->marks = ~Lane{0};
  }
  // This sum stays in registers. If the address of `sums` were taken, it would be stored in every
  // iteration of the loop.
  const __m128i pair =
      _mm_add_epi64(_mm256_castsi256_si128(sums), _mm256_extracti128_si256(sums, 1));
  const __m128i total = _mm_add_epi64(pair, _mm_unpackhi_epi64(pair, pair));
  return static_cast<std::uint64_t>(_mm_cvtsi128_si64(total)) + dot_plainly(lanes, to, marking, i);
}
#endif

}  // namespace

std::uint64_t dot(const Lanes& lanes, std::byte* to, Stores stores) {
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx2")) {
    return dot_avx2<false>(lanes, to, stores, nullptr);
  }
#endif
  return dot_plainly(lanes, to, nullptr, 0);
}

std::uint64_t dot_and_mark(const Lanes& lanes, Marking& marking) {
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx2")) {
    return dot_avx2<true>(lanes, nullptr, Stores::cached, &marking);
  }
#endif
  return dot_plainly(lanes, nullptr, &marking, 0);
}

void finish_streaming() {
#ifdef __x86_64__
  _mm_sfence();
#endif
}

}  // namespace weightcast::kernels
