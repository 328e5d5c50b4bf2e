// Kernels that only move bytes. They write around the caches, which saves reading each line first.
#include <algorithm>
#include <cstring>

#include "kernels/host/avx2.hpp"

namespace weightcast::kernels::host::avx2 {
namespace {

constexpr std::int64_t kLaneBytes = 16;

/// memcpy with non-temporal stores for the whole cache lines. The caller ends with `_mm_sfence`.
WEIGHTCAST_AVX2 inline void stream(std::byte* to, const std::byte* from, std::int64_t bytes) {
  const auto to_next_line = -reinterpret_cast<std::uintptr_t>(to) % kLineBytes;
  std::int64_t done = std::min(static_cast<std::int64_t>(to_next_line), bytes);
  if (done > 0) {
    std::memcpy(to, from, done);
  }
  for (; done + kLineBytes <= bytes; done += kLineBytes) {
    auto* line = reinterpret_cast<__m256i*>(to + done);
    _mm256_stream_si256(line, load(from + done));
    _mm256_stream_si256(line + 1, load(from + done + kVectorBytes));
  }
  if (done < bytes) {
    std::memcpy(to + done, from + done, bytes - done);
  }
}

/// Within each lane, the elements of `a` and `b` in turn: their first halves, then their second.
template <std::int64_t kSize>
WEIGHTCAST_AVX2 inline void interleave(__m256i a, __m256i b, __m256i* out) {
  if constexpr (kSize == 1) {
    out[0] = _mm256_unpacklo_epi8(a, b);
    out[1] = _mm256_unpackhi_epi8(a, b);
  } else if constexpr (kSize == 2) {
    out[0] = _mm256_unpacklo_epi16(a, b);
    out[1] = _mm256_unpackhi_epi16(a, b);
  } else {
    out[0] = _mm256_unpacklo_epi32(a, b);
    out[1] = _mm256_unpackhi_epi32(a, b);
  }
}

/// Transposes two squares, each a lane wide, that lie one above the other. A square of side n is
/// transposed by log2(n) perfect shuffles of its rows.
template <std::int64_t kSize>
WEIGHTCAST_AVX2 inline void transpose_squares(const std::byte* from, std::int64_t from_stride,
                                              Rows to) {
  constexpr std::int64_t kSide = kLaneBytes / kSize;
  // std::array would drop the vectors' alignment.
  __m256i rows[kSide];      // NOLINT(modernize-avoid-c-arrays)
  __m256i shuffled[kSide];  // NOLINT(modernize-avoid-c-arrays)
  for (std::int64_t i = 0; i < kSide; ++i) {
    rows[i] = _mm256_set_m128i(load_half(from + ((kSide + i) * from_stride)),
                               load_half(from + (i * from_stride)));
  }
#pragma GCC unroll 4
  for (std::int64_t round = 1; round < kSide; round *= 2) {
    for (std::int64_t i = 0; i < kSide / 2; ++i) {
      interleave<kSize>(rows[i], rows[i + (kSide / 2)], &shuffled[2 * i]);
    }
    for (std::int64_t i = 0; i < kSide; ++i) {
      rows[i] = shuffled[i];
    }
  }
  for (std::int64_t i = 0; i < kSide; ++i) {
    store(to.data + (i * to.stride), rows[i]);
  }
}

/// A tile is gathered before it is transposed. Rows that are a power of two apart would otherwise
/// evict each other from the cache, and ragged edges need no code of their own.
template <std::int64_t kSize>
class Tile {
 public:
  static constexpr std::int64_t kRows = 128;
  static constexpr std::int64_t kRowBytes = 256;
  static constexpr std::int64_t kColumns = kRowBytes / kSize;

  WEIGHTCAST_AVX2 void gather(const Matrix& from, std::int64_t top, std::int64_t left) {
    rows_ = std::min(kRows, from.rows - top);
    columns_ = std::min(kColumns, from.columns - left);
    for (std::int64_t row = 0; row < rows_; ++row) {
      const std::byte* source = from.data + ((top + row) * from.stride) + (left * kSize);
      if (columns_ < kColumns) {
        std::memcpy(&tile_[row * kRowBytes], source, columns_ * kSize);
        continue;
      }
      for (std::int64_t at = 0; at < kRowBytes; at += kVectorBytes) {
        store(&tile_[(row * kRowBytes) + at], load(source + at));
      }
    }
  }

  WEIGHTCAST_AVX2 void scatter_transposed(Rows to) {
    for (std::int64_t left = 0; left < columns_; left += kSide) {
      for (std::int64_t top = 0; top < rows_; top += 2 * kSide) {
        transpose_squares<kSize>(&tile_[(top * kRowBytes) + (left * kSize)], kRowBytes,
                                 {&strip_[top * kSize], kRows * kSize});
      }
      for (std::int64_t i = 0; i < std::min(kSide, columns_ - left); ++i) {
        stream(to.data + ((left + i) * to.stride), &strip_[i * kRows * kSize], rows_ * kSize);
      }
    }
  }

 private:
  static constexpr std::int64_t kSide = kLaneBytes / kSize;

  alignas(kLineBytes) std::array<std::byte, kRows * kRowBytes> tile_{};
  alignas(kLineBytes) std::array<std::byte, kRows * kLaneBytes> strip_{};
  std::int64_t rows_ = 0;
  std::int64_t columns_ = 0;
};

template <std::int64_t kSize>
WEIGHTCAST_AVX2 void transpose_tiles(const Matrix& from, Rows to) {
  Tile<kSize> tile;
  for (std::int64_t top = 0; top < from.rows; top += Tile<kSize>::kRows) {
    for (std::int64_t left = 0; left < from.columns; left += Tile<kSize>::kColumns) {
      tile.gather(from, top, left);
      tile.scatter_transposed({to.data + (left * to.stride) + (top * kSize), to.stride});
    }
  }
  _mm_sfence();
}

constexpr std::int64_t kPiece = RowGroup::kPieceBytes;

std::byte* piece_of(const RowGroup& group, std::int64_t block, std::int64_t row) {
  return group.blocks.data + (block * group.blocks.stride) + (row * kPiece);
}

/// The bytes of that piece that are not padding.
std::int64_t real_bytes(const RowGroup& group, std::int64_t block, std::int64_t row) {
  return group.rows[row] ? std::clamp<std::int64_t>(group.row_bytes - (block * kPiece), 0, kPiece)
                         : 0;
}

WEIGHTCAST_AVX2 inline void write_piece(const RowGroup& group, std::int64_t block,
                                        std::int64_t row) {
  constexpr std::int64_t kAhead = 4;
  if (real_bytes(group, block + kAhead, row) == kPiece) {
    const std::byte* later = group.rows[row] + ((block + kAhead) * kPiece);
    _mm_prefetch(later, _MM_HINT_T0);
    _mm_prefetch(later + kLineBytes, _MM_HINT_T0);
  }
  std::byte* const piece = piece_of(group, block, row);
  const std::int64_t real = real_bytes(group, block, row);
  if (real == kPiece) {
    stream(piece, group.rows[row] + (block * kPiece), kPiece);
    return;
  }
  std::memset(piece, 0, kPiece);
  if (real > 0) {
    std::memcpy(piece, group.rows[row] + (block * kPiece), real);
  }
}

}  // namespace

void transpose(const Matrix& from, Rows to) {
  switch (size_of(from.dtype)) {
    case 1:
      transpose_tiles<1>(from, to);
      break;
    case 2:
      transpose_tiles<2>(from, to);
      break;
    default:
      transpose_tiles<4>(from, to);
  }
}

WEIGHTCAST_AVX2 void rows_to_blocks(const RowGroup& group) {
  for (std::int64_t top = 0; top < RowGroup::kRows; top += kRowsAtOnce) {
    for (std::int64_t block = 0; block < group.block_count; ++block) {
      for (std::int64_t row = top; row < top + kRowsAtOnce; ++row) {
        write_piece(group, block, row);
      }
    }
  }
  _mm_sfence();
}

WEIGHTCAST_AVX2 void blocks_to_rows(const RowGroup& group) {
  for (std::int64_t block = 0; block < group.block_count; ++block) {
    for (std::int64_t row = 0; row < RowGroup::kRows; ++row) {
      if (const std::int64_t real = real_bytes(group, block, row); real > 0) {
        stream(group.rows[row] + (block * kPiece), piece_of(group, block, row), real);
      }
    }
  }
  _mm_sfence();
}

}  // namespace weightcast::kernels::host::avx2
