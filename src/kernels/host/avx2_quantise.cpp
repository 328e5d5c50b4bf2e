// The quantisers. `Format` is one of the structs in kernels/floats.hpp.
#include <algorithm>
#include <bit>
#include <cstring>
#include <type_traits>

#include "kernels/floats.hpp"
#include "kernels/host/avx2.hpp"

namespace weightcast::kernels::host::avx2 {
namespace {

/// Elements in a vector of floats, and in a step: four vectors, which narrow to one of bytes.
constexpr std::int64_t kFloats = 8;
constexpr std::int64_t kStep = 32;

template <typename Format>
constexpr std::int64_t kSize = sizeof(typename Format::Bits);

auto with_format(DType dtype, const auto& run) {
  if (dtype == DType::bfloat16) {
    return run(BFloat16{});
  }
  return dtype == DType::float16 ? run(Float16{}) : run(Float32{});
}

/// The vector at `index`, of the four in a step.
template <typename Format>
WEIGHTCAST_AVX2 inline __m256 widen(const std::byte* step, std::int64_t index) {
  const std::byte* from = step + (index * kFloats * kSize<Format>);
  if constexpr (std::is_same_v<Format, BFloat16>) {
    return _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_cvtepu16_epi32(load_half(from)), 16));
  } else if constexpr (std::is_same_v<Format, Float16>) {
    return _mm256_cvtph_ps(load_half(from));
  } else {
    return _mm256_castsi256_ps(load(from));
  }
}

/// Four vectors of int32 as bytes, in order, saturated.
WEIGHTCAST_AVX2 inline __m256i narrow(__m256i a, __m256i b, __m256i c, __m256i d) {
  const __m256i by_lane = _mm256_packs_epi16(_mm256_packs_epi32(a, b), _mm256_packs_epi32(c, d));
  return _mm256_permutevar8x32_epi32(by_lane, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
}

/// The last elements of a row, and zeros to fill a step.
template <typename Format>
std::array<std::byte, kStep * kSize<Format>> padded_step(const std::byte* from,
                                                         std::int64_t count) {
  std::array<std::byte, kStep * kSize<Format>> step{};
  std::memcpy(step.data(), from, count * kSize<Format>);
  return step;
}

/// The largest magnitude so far. Compared as integers, magnitudes keep their order, and infinity
/// and NaN come above them all.
template <typename Format>
class Largest {
 public:
  WEIGHTCAST_AVX2 Largest() : lanes_(_mm256_setzero_si256()) {}

  WEIGHTCAST_AVX2 void add_step(const std::byte* step) {
    const __m256i magnitude = _mm256_set1_epi32(kSize<Format> == 2 ? 0x7FFF'7FFF : 0x7FFF'FFFF);
    for (std::int64_t at = 0; at < kStep * kSize<Format>; at += kVectorBytes) {
      lanes_ = larger(lanes_, _mm256_and_si256(load(step + at), magnitude));
    }
  }

  /// As the bits of a float32.
  WEIGHTCAST_AVX2 std::uint32_t bits() const {
    __m256i all = larger(lanes_, _mm256_permute2x128_si256(lanes_, lanes_, 1));
    all = larger(all, _mm256_srli_si256(all, 8));
    all = larger(all, _mm256_srli_si256(all, 4));
    if constexpr (kSize<Format> == 2) {
      all = larger(all, _mm256_srli_si256(all, 2));
    }
    return Format::widen(static_cast<Format::Bits>(_mm256_cvtsi256_si32(all)));
  }

 private:
  WEIGHTCAST_AVX2 static __m256i larger(__m256i a, __m256i b) {
    return kSize<Format> == 2 ? _mm256_max_epu16(a, b) : _mm256_max_epu32(a, b);
  }

  __m256i lanes_;
};

template <typename Format>
WEIGHTCAST_AVX2 void find_largest(const Matrix& from, std::int64_t block_columns, float* to) {
  for (std::int64_t top = 0; top < from.rows; top += kRowsAtOnce) {
    float* block = to;
    for (std::int64_t left = 0; left < from.columns; left += block_columns, ++block) {
      const std::int64_t count = std::min(block_columns, from.columns - left);
      Largest<Format> largest;
      for (std::int64_t row = top; row < std::min(top + kRowsAtOnce, from.rows); ++row) {
        const std::byte* source = from.data + (row * from.stride) + (left * kSize<Format>);
        std::int64_t done = 0;
        for (; done + kStep <= count; done += kStep) {
          largest.add_step(source + (done * kSize<Format>));
        }
        if (done < count) {
          largest.add_step(
              padded_step<Format>(source + (done * kSize<Format>), count - done).data());
        }
      }
      const std::uint32_t above = top == 0 ? 0 : std::bit_cast<std::uint32_t>(*block);
      *block = std::bit_cast<float>(std::max(above, largest.bits()));
    }
  }
}

/// The FP8 codes of the scaled magnitudes, before they are clamped.
template <Scaling kScaling>
WEIGHTCAST_AVX2 inline __m256i magnitude_codes(__m256 values, __m256 factor) {
  const __m256 magnitudes = _mm256_andnot_ps(_mm256_set1_ps(-0.0F), values);
  __m256i bits =
      _mm256_castps_si256(kScaling == Scaling::reciprocal ? _mm256_mul_ps(magnitudes, factor)
                                                          : _mm256_div_ps(magnitudes, factor));
  if constexpr (kScaling == Scaling::bfloat16_quotient) {
    const __m256i odd = _mm256_and_si256(_mm256_srli_epi32(bits, 16), _mm256_set1_epi32(1));
    bits = _mm256_add_epi32(bits, _mm256_add_epi32(odd, _mm256_set1_epi32(0x7FFF)));
    bits = _mm256_and_si256(bits, _mm256_set1_epi32(~0xFFFF));
  }
  // From 2^e up, codes are 2^(e-3) apart, as floats are from 2^(e+20). So adding that power rounds
  // to even, and leaves the number of steps in the low bits. Subnormal codes share e = -6.
  constexpr int kLeastExponent = 127 - 6;
  const __m256i exponent =
      _mm256_max_epi32(_mm256_srli_epi32(bits, 23), _mm256_set1_epi32(kLeastExponent));
  const __m256i power = _mm256_slli_epi32(_mm256_add_epi32(exponent, _mm256_set1_epi32(20)), 23);
  const __m256 sum = _mm256_add_ps(_mm256_castsi256_ps(bits), _mm256_castsi256_ps(power));
  const __m256i steps = _mm256_sub_epi32(_mm256_castps_si256(sum), power);
  return _mm256_add_epi32(
      steps, _mm256_slli_epi32(_mm256_sub_epi32(exponent, _mm256_set1_epi32(kLeastExponent)), 3));
}

template <typename Format, Scaling kScaling>
WEIGHTCAST_AVX2 inline __m256i fp8_step(const std::byte* step, __m256 factor) {
  const __m256 a = widen<Format>(step, 0);
  const __m256 b = widen<Format>(step, 1);
  const __m256 c = widen<Format>(step, 2);
  const __m256 d = widen<Format>(step, 3);
  const __m256i codes =
      narrow(magnitude_codes<kScaling>(a, factor), magnitude_codes<kScaling>(b, factor),
             magnitude_codes<kScaling>(c, factor), magnitude_codes<kScaling>(d, factor));
  // Saturation keeps the top bit, even of a negative zero.
  const __m256i signs = narrow(_mm256_castps_si256(a), _mm256_castps_si256(b),
                               _mm256_castps_si256(c), _mm256_castps_si256(d));
  return _mm256_or_si256(_mm256_min_epi8(codes, _mm256_set1_epi8(0x7E)),
                         _mm256_and_si256(signs, _mm256_set1_epi8(-0x80)));
}

template <typename Format, Scaling kScaling>
WEIGHTCAST_AVX2 void encode_fp8(const Matrix& from, std::int64_t block_columns, const float* scales,
                                Rows to) {
  for (std::int64_t row = 0; row < from.rows; ++row) {
    const std::byte* const source = from.data + (row * from.stride);
    std::byte* const codes = to.data + (row * to.stride);
    const float* scale = scales;
    for (std::int64_t left = 0; left < from.columns; left += block_columns, ++scale) {
      const __m256 factor = _mm256_set1_ps(kScaling == Scaling::reciprocal ? 1 / *scale : *scale);
      const std::int64_t end = std::min(left + block_columns, from.columns);
      std::int64_t at = left;
      for (; at + kStep <= end; at += kStep) {
        store(codes + at, fp8_step<Format, kScaling>(source + (at * kSize<Format>), factor));
      }
      if (at < end) {
        const auto step = padded_step<Format>(source + (at * kSize<Format>), end - at);
        const __m256i last = fp8_step<Format, kScaling>(step.data(), factor);
        std::memcpy(codes + at, &last, end - at);
      }
    }
  }
}

/// The vector at `index` of a group, divided by its scale and rounded to even.
template <typename Format>
WEIGHTCAST_AVX2 inline __m256i levels(const std::byte* group, std::int64_t index, __m256 scale) {
  return _mm256_cvtps_epi32(_mm256_div_ps(widen<Format>(group, index), scale));
}

template <typename Format>
WEIGHTCAST_AVX2 inline void pack_group(const std::byte* group, float scale, std::byte* to) {
  const __m256 scales = _mm256_set1_ps(scale);
  const __m256i bytes = narrow(levels<Format>(group, 0, scales), levels<Format>(group, 1, scales),
                               levels<Format>(group, 2, scales), levels<Format>(group, 3, scales));
  const __m256i nibbles = _mm256_add_epi8(bytes, _mm256_set1_epi8(8));
  const __m256i pairs = _mm256_maddubs_epi16(nibbles, _mm256_set1_epi16(0x10'01));  // a + 16 b
  _mm_storeu_si128(
      reinterpret_cast<__m128i*>(to),
      _mm_packus_epi16(_mm256_castsi256_si128(pairs), _mm256_extracti128_si256(pairs, 1)));
}

template <typename Format>
WEIGHTCAST_AVX2 bool encode_int4(const Matrix& from, Rows packed, Rows scales) {
  std::uint32_t worst = 0;
  for (std::int64_t row = 0; row < from.rows; ++row) {
    for (std::int64_t index = 0; index < from.columns / kStep; ++index) {
      const std::byte* group = from.data + (row * from.stride) + (index * kStep * kSize<Format>);
      Largest<Format> largest;
      largest.add_step(group);
      const std::uint32_t bits = largest.bits();
      worst = std::max(worst, bits);

      const float scale = std::max(std::bit_cast<float>(bits) * (1.0F / 7.0F), 1e-5F);
      pack_group<Format>(group, scale, packed.data + (row * packed.stride) + (index * kStep / 2));
      const auto stored = Format::narrow(std::bit_cast<std::uint32_t>(scale));
      std::memcpy(scales.data + (row * scales.stride) + (index * kSize<Format>), &stored,
                  sizeof stored);
    }
  }
  return worst < Float32::kInfinity;
}

}  // namespace

void largest(const Matrix& from, std::int64_t block_columns, float* to) {
  with_format(from.dtype,
              [&]<typename Format>(Format) { find_largest<Format>(from, block_columns, to); });
}

void to_fp8(const Matrix& from, std::int64_t block_columns, const float* scales, Scaling scaling,
            Rows to) {
  with_format(from.dtype, [&]<typename Format>(Format) {
    if (scaling == Scaling::reciprocal) {
      encode_fp8<Format, Scaling::reciprocal>(from, block_columns, scales, to);
    } else if (scaling == Scaling::quotient) {
      encode_fp8<Format, Scaling::quotient>(from, block_columns, scales, to);
    } else {
      encode_fp8<Format, Scaling::bfloat16_quotient>(from, block_columns, scales, to);
    }
  });
}

bool to_int4(const Matrix& from, Rows packed, Rows scales) {
  return with_format(from.dtype, [&]<typename Format>(Format) {
    return encode_int4<Format>(from, packed, scales);
  });
}

}  // namespace weightcast::kernels::host::avx2
