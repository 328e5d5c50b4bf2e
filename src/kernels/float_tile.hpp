// A tile of a matrix of floats, which a block of threads reads once into its shared memory.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "base/limits.hpp"
#include "kernels/block.hpp"
#include "kernels/codes.hpp"
#include "kernels/move.hpp"
#include "kernels/words.hpp"

namespace weightcast::kernels {

/// A position within a tile or a matrix.
struct Cell {
  unsigned row;
  unsigned column;
};

/// Some elements of a matrix in memory. Strides are in bytes.
struct FloatRegion {
  const std::byte* corner;
  std::int64_t row_stride;
  std::int64_t column_stride;
  unsigned rows;
  unsigned columns;
  DType held;
};

/// It holds the floats in the dtype `kept`, which is theirs or else narrower than their float32.
/// That of a 16-bit dtype is as large as a block of FP8, and that of float32 has half the rows.
class FloatTile {
 public:
  static constexpr unsigned kColumns = kFp8BlockSide;
  /// One thread encodes a strip of adjacent elements, whose codes are one Word.
  static constexpr unsigned kStrip = sizeof(Word);
  static constexpr unsigned kStripsPerRow = kColumns / kStrip;
  using Strip = std::array<float, kStrip>;

  WEIGHTCAST_HOST_DEVICE static constexpr unsigned rows_for(DType kept) {
    return kept == DType::float32 ? kColumns / 2 : kColumns;
  }

  /// Numbers the runs of `width` elements along the rows, or else down the columns. Threads take
  /// them in that order, so that their accesses coalesce in a transposed matrix too.
  WEIGHTCAST_HOST_DEVICE static Cell cell_at(unsigned index, unsigned width, unsigned rows,
                                             bool is_downward) {
    const unsigned across = kColumns / width;
    return is_downward
               ? Cell{index & (rows - 1),
                      (rows == kColumns ? index / kColumns : index / (kColumns / 2)) * width}
               : Cell{index / across, index % across * width};
  }

  /// Fills the tile, with zeros beyond the region, and returns its largest magnitude. That is not
  /// finite if an element is not.
  WEIGHTCAST_HOST_DEVICE float load(const FloatRegion& from, DType kept) {
    PerThread<std::uint32_t> largest;
    Block::exchange([&](unsigned thread) {
      if (kept == DType::float32) {
        largest[thread] = load_share<Float32, Float32>(from, thread);
      } else if (from.held == kept) {
        largest[thread] = load_share<BFloat16, BFloat16>(from, thread);  // or the bits of a float16
      } else if (kept == DType::bfloat16) {
        largest[thread] = load_share<Float32, BFloat16>(from, thread);
      } else {
        largest[thread] = load_share<Float32, Float16>(from, thread);
      }
    });
    Block::all_reduce<kThreadsPerBlock>(largest, [](auto a, auto b) { return a > b ? a : b; });
    if (kept == DType::float32) {
      return value_of<Float32>(largest[0] >> 1U);
    }
    const auto bits = static_cast<std::uint16_t>(largest[0] >> 17U);
    return kept == DType::bfloat16 ? value_of<BFloat16>(bits) : value_of<Float16>(bits);
  }

  [[nodiscard]] WEIGHTCAST_HOST_DEVICE Strip strip(Cell first, DType kept) const {
    Strip values{};
    with_format(kept, [&](auto format) {
      using Format = decltype(format);
      constexpr unsigned kCount = kPerWord<Format>;
      for (unsigned done = 0; done < kStrip; done += kCount) {
        const Word word = words_[place_of<Format>(first) + (done / kCount)];
        for (unsigned i = 0; i < kCount; ++i) {
          values[done + i] = value_of<Format>(word.template get<typename Format::Bits>(i));
        }
      }
    });
    return values;
  }

  [[nodiscard]] WEIGHTCAST_HOST_DEVICE float at(Cell cell, DType kept) const {
    float value = 0;
    with_format(kept, [&](auto format) {
      using Format = decltype(format);
      const Word& word = words_[place_of<Format>(cell)];
      value = value_of<Format>(
          word.template get<typename Format::Bits>(cell.column % kPerWord<Format>));
    });
    return value;
  }

 private:
  template <typename Format>
  static constexpr unsigned kPerWord = sizeof(Word) / sizeof(typename Format::Bits);
  static constexpr unsigned kWords = kColumns * kColumns / kPerWord<BFloat16>;

  /// Each row has a spare Word, so that a column lies in different banks of shared memory.
  template <typename Format>
  WEIGHTCAST_HOST_DEVICE static unsigned place_of(Cell cell) {
    return (cell.row * ((kColumns / kPerWord<Format>)+1)) + (cell.column / kPerWord<Format>);
  }

  /// `element(i)` gives the bits of element i as `Held`.
  template <typename Held, typename Kept>
  WEIGHTCAST_HOST_DEVICE static Word gather(auto element) {
    Word word{};
    for (unsigned i = 0; i < kPerWord<Kept>; ++i) {
      if constexpr (std::is_same_v<Held, Kept>) {
        word.set(i, static_cast<Kept::Bits>(element(i)));
      } else {
        word.set(i, nearest<Kept>(same_bits<float>(element(i))));
      }
    }
    return word;
  }

  /// Loads one thread's Words. It returns the bits of their largest magnitude, shifted to the top:
  /// as integers, magnitudes keep their order, and infinity and NaN come above them all.
  template <typename Held, typename Kept>
  WEIGHTCAST_HOST_DEVICE std::uint32_t load_share(const FloatRegion& from, unsigned thread) {
    constexpr std::int64_t kSize = sizeof(typename Held::Bits);
    const auto starts = reinterpret_cast<std::uintptr_t>(from.corner) |
                        static_cast<std::uintptr_t>(from.row_stride);
    const bool has_whole_words = from.column_stride == kSize && starts % sizeof(Word) == 0 &&
                                 from.columns % kPerWord<Kept> == 0;
    return has_whole_words ? load_by_words<Held, Kept>(from, thread)
                           : load_by_elements<Held, Kept>(from, thread);
  }

  template <typename Kept>
  WEIGHTCAST_HOST_DEVICE void keep(Cell cell, const Word& word, std::uint32_t& largest) {
    words_[place_of<Kept>(cell)] = word;
    for (const std::uint32_t lane : word.lanes) {
      largest = lane << 1U > largest ? lane << 1U : largest;
      if constexpr (!std::is_same_v<Kept, Float32>) {
        largest = lane << 17U > largest ? lane << 17U : largest;
      }
    }
  }

  template <typename Held, typename Kept>
  WEIGHTCAST_HOST_DEVICE std::uint32_t load_by_elements(const FloatRegion& from, unsigned thread) {
    constexpr unsigned kCount = kPerWord<Kept>;
    constexpr unsigned kRows = kWords * kCount / kColumns;
    std::uint32_t largest = 0;
    WEIGHTCAST_UNROLL_BY(1)
    for (unsigned index = thread; index < kWords; index += kThreadsPerBlock) {
      const Cell cell = cell_at(index, kCount, kRows, from.row_stride < from.column_stride);
      const std::int64_t offset = (cell.row * from.row_stride) + (cell.column * from.column_stride);
      const bool has_all = cell.row < from.rows && cell.column + kCount <= from.columns;
      const auto element = [&](unsigned i) -> std::uint32_t {
        return kernels::load<typename Held::Bits>(from.corner + offset + (i * from.column_stride));
      };
      const auto element_or_zero = [&](unsigned i) {
        return cell.row < from.rows && cell.column + i < from.columns ? element(i) : 0;
      };
      keep<Kept>(cell, has_all ? gather<Held, Kept>(element) : gather<Held, Kept>(element_or_zero),
                 largest);
    }
    return largest;
  }

  template <typename Held, typename Kept>
  WEIGHTCAST_HOST_DEVICE std::uint32_t load_by_words(const FloatRegion& from, unsigned thread) {
    constexpr unsigned kCount = kPerWord<Kept>;
    constexpr unsigned kRows = kWords * kCount / kColumns;
    constexpr std::int64_t kSize = sizeof(typename Held::Bits);
    // A thread has this many loads in flight before it uses the first.
    constexpr unsigned kLoads = 8;
    constexpr unsigned kWidth = kCount / kPerWord<Held>;
    constexpr unsigned kRowStep = kThreadsPerBlock * kCount / kColumns;
    const Cell first = cell_at(thread, kCount, kRows, false);
    const unsigned rows = first.column < from.columns ? from.rows : 0;
    const std::int64_t step = kRowStep * from.row_stride;
    std::int64_t offset = (first.row * from.row_stride) + (first.column * kSize);
    std::uint32_t largest = 0;
    WEIGHTCAST_UNROLL_BY(1)
    for (unsigned done = 0; done < kRows; done += kLoads / kWidth * kRowStep) {
      const unsigned top = first.row + done;
      std::array<Word, kLoads> read{};
      for (unsigned i = 0; i < kLoads; i += kWidth, offset += step) {
        for (unsigned part = 0; part < kWidth; ++part) {
          if (top + (i / kWidth * kRowStep) < rows) {
            read[i + part] = load_aligned<Word>(from.corner + offset + (part * sizeof(Word)));
          }
        }
      }
      for (unsigned i = 0; i < kLoads; i += kWidth) {
        const Cell cell{top + (i / kWidth * kRowStep), first.column};
        if constexpr (kWidth == 1) {
          keep<Kept>(cell, read[i], largest);
        } else {
          const auto element = [&](unsigned at) { return read[i + (at / 4)].lanes[at % 4]; };
          keep<Kept>(cell, gather<Held, Kept>(element), largest);
        }
      }
    }
    return largest;
  }

  std::array<Word, kWords + kColumns> words_;
};

}  // namespace weightcast::kernels
