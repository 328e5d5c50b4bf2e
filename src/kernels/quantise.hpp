// The kernel that quantises floats to 8-bit codes. Each block of threads reads one tile, finds its
// scales, writes the codes and scales where they belong, digests them, and flags a NaN or an
// infinity.
#pragma once

#include <array>
#include <cmath>
#include <cstdint>

#include "kernels/digest_keys.hpp"
#include "kernels/quantise_table.hpp"

namespace weightcast::kernels {

/// The work of one block of threads.
class TileQuantiser {
 public:
  struct Shared {
    FloatTile tile;
    std::array<Scale, FloatTile::kColumns> scales;  ///< of each row, if each has only one
  };

  /// Tiles are numbered in row-major order.
  WEIGHTCAST_HOST_DEVICE TileQuantiser(const QuantiseWindow& window, unsigned index, Shared& shared)
      : window_(window),
        tile_(shared.tile),
        scales_(shared.scales),
        is_first_(index == 0),
        rows_(FloatTile::rows_for(window.rule.weight)) {
    const Cell tiles = window.tiles_in_matrix();
    const unsigned band = index / tiles.column;
    matrix_ = band / tiles.row;
    corner_ = {band % tiles.row * rows_, index % tiles.column * FloatTile::kColumns};
    extent_ = {
        static_cast<unsigned>(least(rows_, window.extent.row - corner_.row)),
        static_cast<unsigned>(least(FloatTile::kColumns, window.extent.column - corner_.column))};
  }

  WEIGHTCAST_HOST_DEVICE void run() const {
    const float largest = window_.floats != nullptr ? load() : 0;
    if (window_.task == Task::find_largest) {
      raise_largest(largest);
      return;
    }
    if (has_one_scale_in_row()) {
      Block::exchange([&](unsigned row) {
        if (row < extent_.row) {
          scales_[row] = scale_from(window_.rule, window_.task == Task::by_tile
                                                      ? largest
                                                      : read_largest(in_matrix({row, 0})));
        }
      });
    }
    PerThread<std::uint64_t> terms;
    Block::each_thread([&](unsigned thread) {
      terms[thread] = is_first_ && thread == 0 ? window_.constant : 0;
      if (window_.codes.is_wanted()) {
        terms[thread] += window_.codes.key * write_codes(thread);
      }
      if (window_.scales.is_wanted()) {
        terms[thread] += window_.scales.key * write_scales(thread);
      }
    });
    if (window_.sum != nullptr) {
      add_to(window_.sum, terms);
    }
  }

 private:
  using Task = QuantiseWindow::Task;
  static constexpr unsigned kStrip = FloatTile::kStrip;

  template <typename Bits>
  WEIGHTCAST_HOST_DEVICE static void raise(Bits* to, Bits value) {
#ifdef __CUDA_ARCH__
    using Unsigned = std::conditional_t<sizeof(Bits) == 8, unsigned long long, unsigned>;
    atomicMax(reinterpret_cast<Unsigned*>(to), Unsigned{value});
#else
    *to = value > *to ? value : *to;
#endif
  }

  WEIGHTCAST_HOST_DEVICE static bool is_finite(float value) {
    return (same_bits<Float32::Bits>(value) & Float32::kInfinity) != Float32::kInfinity;
  }

  [[nodiscard]] WEIGHTCAST_HOST_DEVICE unsigned strips() const {
    return rows_ * FloatTile::kStripsPerRow;
  }
  [[nodiscard]] WEIGHTCAST_HOST_DEVICE bool has(Cell in_tile) const {
    return in_tile.row < extent_.row && in_tile.column < extent_.column;
  }
  [[nodiscard]] WEIGHTCAST_HOST_DEVICE Cell in_matrix(Cell in_tile) const {
    return {corner_.row + in_tile.row, corner_.column + in_tile.column};
  }
  [[nodiscard]] WEIGHTCAST_HOST_DEVICE Cell block_of(Cell cell) const {
    return {window_.block_rows.divide(cell.row), window_.block_columns.divide(cell.column)};
  }
  [[nodiscard]] WEIGHTCAST_HOST_DEVICE Float32::Bits* largest_at(Cell cell) const {
    return reinterpret_cast<Float32::Bits*>(
        window_.largest + window_.largest_strides.offset_of(matrix_, block_of(cell)));
  }

  /// Returns the tile's largest magnitude.
  [[nodiscard]] WEIGHTCAST_HOST_DEVICE float load() const {
    const StackStrides& strides = window_.strides;
    const float largest =
        tile_.load({window_.floats + strides.offset_of(matrix_, corner_), strides.row,
                    strides.column, extent_.row, extent_.column, window_.held},
                   window_.rule.weight);
    if (!is_finite(largest)) {
      Block::each_thread([&](unsigned thread) { flag_first_non_finite(thread); });
    }
    return largest;
  }

  WEIGHTCAST_HOST_DEVICE void flag_first_non_finite(unsigned thread) const {
    WEIGHTCAST_UNROLL_BY(1)
    for (unsigned index = thread; index < strips() * kStrip; index += kThreadsPerBlock) {
      const Cell in_tile = FloatTile::cell_at(index, 1, rows_, false);
      if (const float value = tile_.at(in_tile, window_.rule.weight); !is_finite(value)) {
        const Cell cell = in_matrix(in_tile);
        const std::uint64_t row = (std::uint64_t{matrix_} * window_.extent.row) + cell.row;
        const std::uint64_t element = (row * window_.extent.column) + cell.column;
        raise(window_.flag, NonFiniteFlag::at(element, std::isnan(value)).bits);
        return;
      }
    }
  }

  WEIGHTCAST_HOST_DEVICE static bool is_multiple(Divisor side, unsigned power_of_two) {
    return side.value == QuantiseWindow::kAll || (side.value & (power_of_two - 1)) == 0;
  }
  [[nodiscard]] WEIGHTCAST_HOST_DEVICE bool has_one_scale_in_row() const {
    return is_multiple(window_.block_columns, FloatTile::kColumns);
  }

  WEIGHTCAST_HOST_DEVICE void raise_largest(float in_tile) const {
    const bool is_one_block = has_one_scale_in_row() && is_multiple(window_.block_rows, rows_);
    Block::each_thread([&](unsigned thread) {
      if (!is_one_block) {
        raise_largest_in_row(thread);
      } else if (thread == 0) {
        raise(largest_at(corner_), same_bits<Float32::Bits>(in_tile));
      }
    });
  }

  /// Each thread takes adjacent strips, so that those in one block share an atomic operation.
  WEIGHTCAST_HOST_DEVICE void raise_largest_in_row(unsigned thread) const {
    const unsigned width = FloatTile::kColumns * rows_ / kThreadsPerBlock;
    Cell cell{thread & (rows_ - 1),
              (thread & ~(rows_ - 1)) * FloatTile::kColumns / kThreadsPerBlock};
    const unsigned end = least(cell.column + width, cell.row < extent_.row ? extent_.column : 0);
    float largest = 0;
    WEIGHTCAST_UNROLL_BY(1)
    for (; cell.column < end; cell.column += kStrip) {
      for (const float value : tile_.strip(cell, window_.rule.weight)) {
        largest = std::fmax(largest, std::fabs(value));
      }
      if (cell.column + kStrip >= end ||
          begins_block(window_.block_columns, in_matrix(cell).column + kStrip)) {
        raise(largest_at(in_matrix(cell)), same_bits<Float32::Bits>(largest));
        largest = 0;
      }
    }
  }

  WEIGHTCAST_HOST_DEVICE static bool begins_block(Divisor side, unsigned index) {
    return side.divide(index) * side.value == index;
  }

  [[nodiscard]] WEIGHTCAST_HOST_DEVICE float read_largest(Cell cell) const {
    const float largest = rounded_to(window_.rule.weight, same_bits<float>(*largest_at(cell)));
    if (!is_finite(largest)) {
      raise(window_.flag, NonFiniteFlag::kInLargest);
    }
    return largest;
  }

  [[nodiscard]] WEIGHTCAST_HOST_DEVICE Scale scale_at(Cell in_tile) const {
    return has_one_scale_in_row() ? scales_[in_tile.row]
                                  : scale_from(window_.rule, read_largest(in_matrix(in_tile)));
  }

  /// This and `write_scales` return the digest terms of what the thread has stored.
  [[nodiscard]] WEIGHTCAST_HOST_DEVICE std::uint64_t write_codes(unsigned thread) const {
    const QuantisedOutput& to = window_.codes;
    const auto is_aligned = [&](std::int64_t offset) {
      return (reinterpret_cast<std::uintptr_t>(to.origin) | static_cast<std::uintptr_t>(offset)) %
                 sizeof(Word) ==
             0;
    };
    // Threads go down the columns of a transposed output, so that their stores coalesce.
    const bool is_downward = to.strides.row < to.strides.column;
    Cell in_tile = FloatTile::cell_at(thread, kStrip, rows_, is_downward);
    const Cell step = FloatTile::cell_at(kThreadsPerBlock, kStrip, rows_, is_downward);
    const std::int64_t offset_step = to.strides.offset_of(0, step);
    std::int64_t offset = to.base + to.strides.offset_of(matrix_, in_matrix(in_tile));

    // Away from the edges, checking the tile's first and last strips is enough.
    const Cell last = in_matrix({rows_ - 1, FloatTile::kColumns - kStrip});
    const bool takes_all = to.strides.column == 1 && is_aligned(offset | offset_step) &&
                           to.takes(in_matrix(in_tile), offset) &&
                           to.takes(last, to.base + to.strides.offset_of(matrix_, last), kStrip);
    std::uint64_t terms = 0;
    WEIGHTCAST_UNROLL_BY(1)
    for (; has(in_tile);
         in_tile = {in_tile.row + step.row, in_tile.column + step.column}, offset += offset_step) {
      // A window also covers the rows that only the bucket's scales need.
      if (!takes_all && to.misses(in_matrix(in_tile), offset, kStrip)) {
        continue;
      }
      const Word codes{
          encode(window_.rule, scale_at(in_tile), tile_.strip(in_tile, window_.rule.weight))};
      if (takes_all || (to.strides.column == 1 && is_aligned(offset) &&
                        to.takes(in_matrix(in_tile), offset, kStrip))) {
        store_aligned(to.origin + offset, codes);
        terms += window_.sum != nullptr ? weigh_word(codes, offset) : 0;
      } else {
        terms += write_singly(codes, in_matrix(in_tile), offset);
      }
    }
    return terms;
  }

  /// `weigh` for an aligned Word, whose lanes are all in one page.
  WEIGHTCAST_HOST_DEVICE static std::uint64_t weigh_word(const Word& word, std::uint64_t start) {
    const std::uint64_t first = start / sizeof(Word) * word.lanes.size();
    std::uint64_t in_page = 0;
    for (std::size_t i = 0; i < word.lanes.size(); ++i) {
      in_page += std::uint64_t{word.lanes[i]} * lane_key(first + i);
    }
    return in_page * page_key(first);
  }

  /// For a strip that is unaligned, strided, or cut by an edge of the box or of its run.
  [[nodiscard]] WEIGHTCAST_HOST_DEVICE std::uint64_t write_singly(const Word& codes, Cell cell,
                                                                  std::int64_t offset) const {
    const QuantisedOutput& to = window_.codes;
    std::uint64_t low = codes.lanes[0] | (std::uint64_t{codes.lanes[1]} << 32U);
    std::uint64_t high = codes.lanes[2] | (std::uint64_t{codes.lanes[3]} << 32U);
    std::uint64_t terms = 0;
    WEIGHTCAST_UNROLL_BY(1)
    for (unsigned i = 0; i < kStrip; ++i, ++cell.column, offset += to.strides.column) {
      if (to.takes(cell, offset)) {
        terms += write(to, offset, static_cast<std::uint8_t>(low));
      }
      low = (low >> 8U) | (high << 56U);
      high >>= 8U;
    }
    return terms;
  }

  /// An element never straddles two lanes of the digest.
  template <typename Bits>
  WEIGHTCAST_HOST_DEVICE static std::uint64_t write(const QuantisedOutput& to, std::int64_t offset,
                                                    Bits bits) {
    store(to.origin + offset, bits);
    const auto start = static_cast<std::uint64_t>(offset);
    const std::uint64_t lane = start / kLaneBytes;
    return to.key != 0 ? (std::uint64_t{bits} << (8 * (start % kLaneBytes))) * lane_key(lane) *
                             page_key(lane)
                       : 0;
  }

  /// Each scale is written where its block begins.
  [[nodiscard]] WEIGHTCAST_HOST_DEVICE std::uint64_t write_scales(unsigned thread) const {
    const QuantisedOutput& to = window_.scales;
    // Only the first column of strips can begin a block as wide as the tile.
    const unsigned candidates = has_one_scale_in_row() ? rows_ : strips();
    std::uint64_t terms = 0;
    WEIGHTCAST_UNROLL_BY(1)
    for (unsigned index = thread; index < candidates; index += kThreadsPerBlock) {
      const Cell in_tile = FloatTile::cell_at(index, kStrip, rows_, has_one_scale_in_row());
      const Cell cell = in_matrix(in_tile);
      if (!has(in_tile) || !begins_block(window_.block_rows, cell.row) ||
          !begins_block(window_.block_columns, cell.column)) {
        continue;
      }
      const std::int64_t offset = to.base + to.strides.offset_of(matrix_, block_of(cell));
      if (!to.takes(block_of(cell), offset)) {
        continue;
      }
      const float stored = scale_at(in_tile).stored;
      if (to.dtype == DType::uint8) {
        terms += write(to, offset, static_cast<std::uint8_t>(stored));
      } else {
        with_format(to.dtype, [&](auto format) {
          terms += write(to, offset, nearest<decltype(format)>(stored));
        });
      }
    }
    return terms;
  }

  const QuantiseWindow& window_;
  FloatTile& tile_;
  std::array<Scale, FloatTile::kColumns>& scales_;
  bool is_first_;
  unsigned rows_;  // of a whole tile
  unsigned matrix_;
  Cell corner_;
  Cell extent_;
};

/// The kernel's one argument, which holds its table. So a launch needs no upload, and no memory
/// that must outlive the call. CUDA allows 32,764 bytes of arguments since 12.1.
struct QuantiseLaunch {
  static constexpr unsigned kMostWindows = 32;
  static constexpr unsigned kResidentBlocks = 4;

  unsigned size = 0;
  std::array<unsigned, kMostWindows> ends{};  ///< the tiles of the windows up to each
  std::array<QuantiseWindow, kMostWindows> windows{};

  void add(const QuantiseWindow& window) {
    const Cell tiles = window.tiles_in_matrix();
    ends.at(size) = blocks() + (window.matrices * tiles.row * tiles.column);
    windows.at(size++) = window;
  }

  [[nodiscard]] unsigned blocks() const { return size == 0 ? 0 : ends[size - 1]; }

  WEIGHTCAST_HOST_DEVICE void run(Block block) const {
    unsigned index = 0;
    for (unsigned high = size - 1; index < high;) {
      const unsigned middle = (index + high) / 2;
      if (ends[middle] <= block.index()) {
        index = middle + 1;
      } else {
        high = middle;
      }
    }
    WEIGHTCAST_SHARED TileQuantiser::Shared shared;
    TileQuantiser(windows[index], block.index() - (index == 0 ? 0 : ends[index - 1]), shared).run();
  }
};

static_assert(sizeof(QuantiseLaunch) <= 32'764);

}  // namespace weightcast::kernels
