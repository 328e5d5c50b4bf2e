// The kernels for x86-64. kernels.hpp describes them.
#pragma once

#include <immintrin.h>

#include "kernels/host/kernels.hpp"

// Set for each function, not each file: the linker could otherwise pick an AVX2 copy of some inline
// function for code that runs on any CPU.
#define WEIGHTCAST_AVX2 [[gnu::target("avx2,f16c")]]

namespace weightcast::kernels::host::avx2 {

inline constexpr std::int64_t kVectorBytes = 32;
inline constexpr std::int64_t kLineBytes = 64;
/// Few enough rows that the CPU prefetches along each.
inline constexpr std::int64_t kRowsAtOnce = 8;

WEIGHTCAST_AVX2 inline __m256i load(const void* from) {
  return _mm256_loadu_si256(static_cast<const __m256i*>(from));
}
WEIGHTCAST_AVX2 inline __m128i load_half(const void* from) {
  return _mm_loadu_si128(static_cast<const __m128i*>(from));
}
WEIGHTCAST_AVX2 inline void store(void* to, __m256i vector) {
  _mm256_storeu_si256(static_cast<__m256i*>(to), vector);
}

void transpose(const Matrix& from, Rows to);
WEIGHTCAST_AVX2 void rows_to_blocks(const RowGroup& group);
WEIGHTCAST_AVX2 void blocks_to_rows(const RowGroup& group);
void largest(const Matrix& from, std::int64_t block_columns, float* to);
void to_fp8(const Matrix& from, std::int64_t block_columns, const float* scales, Scaling scaling,
            Rows to);
bool to_int4(const Matrix& from, Rows packed, Rows scales);

}  // namespace weightcast::kernels::host::avx2
