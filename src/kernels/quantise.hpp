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
  /// Tiles are numbered in row-major order.
  WEIGHTCAST_HOST_DEVICE TileQuantiser(const QuantiseWindow& window, unsigned index,
                                       FloatTile& tile)
      : window_(window),
        tile_(tile),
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
    PerThread<std::uint64_t> terms;
    Block::each_thread([&](unsigned thread) {
      const Scale own = window_.task == Task::by_tile ? scale_from(window_.rule, largest) : Scale();
      terms[thread] = is_first_ && thread == 0 ? window_.constant : 0;
      if (window_.codes.is_wanted()) {
        terms[thread] += window_.codes.key * write_codes(thread, own);
      }
      if (window_.scales.is_wanted()) {
        terms[thread] += window_.scales.key * write_scales(thread, own);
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
    return {cell.row / window_.block.row, cell.column / window_.block.column};
  }
  [[nodiscard]] WEIGHTCAST_HOST_DEVICE Float32::Bits* largest_of(Cell block) const {
    return reinterpret_cast<Float32::Bits*>(window_.largest +
                                            window_.largest_strides.offset_of(matrix_, block));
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
    WEIGHTCAST_ROLLED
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

  /// Threads whose strips are sure to be in one block share one atomic operation.
  WEIGHTCAST_HOST_DEVICE void raise_largest(float in_tile) const {
    const auto spans = [](unsigned side, unsigned of_tile) {
      return side == QuantiseWindow::kAll || side % of_tile == 0;
    };
    const bool spans_row = spans(window_.block.column, FloatTile::kColumns);
    if (spans_row && spans(window_.block.row, rows_)) {
      Block::each_thread([&](unsigned thread) {
        if (thread == 0) {
          raise(largest_of(block_of(corner_)), same_bits<Float32::Bits>(in_tile));
        }
      });
      return;
    }
    WEIGHTCAST_ROLLED
    for (unsigned first = 0; first < strips(); first += kThreadsPerBlock) {
      PerThread<float> largest;
      Block::each_thread([&](unsigned thread) {
        const Cell cell = FloatTile::cell_at(first + thread, kStrip, rows_, false);
        for (const float value : tile_.strip(cell, window_.rule.weight)) {
          largest[thread] = std::fmax(largest[thread], std::fabs(value));
        }
      });
      if (spans_row) {
        Block::all_reduce<FloatTile::kStripsPerRow>(
            largest, [](float a, float b) { return std::fmax(a, b); });
      }
      Block::each_thread([&](unsigned thread) {
        const Cell cell = FloatTile::cell_at(first + thread, kStrip, rows_, false);
        if (has(cell) && (!spans_row || cell.column == 0)) {
          raise(largest_of(block_of(in_matrix(cell))), same_bits<Float32::Bits>(largest[thread]));
        }
      });
    }
  }

  [[nodiscard]] WEIGHTCAST_HOST_DEVICE Scale scale_of(Cell block) const {
    const float largest = rounded_to(window_.rule.weight, same_bits<float>(*largest_of(block)));
    if (!is_finite(largest)) {
      raise(window_.flag, NonFiniteFlag::kInLargest);
    }
    return scale_from(window_.rule, largest);
  }

  /// This and `write_scales` return the digest terms of what the thread has stored.
  [[nodiscard]] WEIGHTCAST_HOST_DEVICE std::uint64_t write_codes(unsigned thread, Scale own) const {
    const QuantisedOutput& to = window_.codes;
    const bool is_downward = to.strides.row < to.strides.column;
    std::uint64_t terms = 0;
    WEIGHTCAST_ROLLED
    for (unsigned index = thread; index < strips(); index += kThreadsPerBlock) {
      const Cell in_tile = FloatTile::cell_at(index, kStrip, rows_, is_downward);
      if (!has(in_tile)) {
        continue;
      }
      const Cell cell = in_matrix(in_tile);
      const Scale scale = window_.task == Task::by_tile ? own : scale_of(block_of(cell));
      const Word codes{encode(window_.rule, scale, tile_.strip(in_tile, window_.rule.weight))};

      const std::int64_t offset = to.base + to.strides.offset_of(matrix_, cell);
      const auto starts =
          reinterpret_cast<std::uintptr_t>(to.origin) | static_cast<std::uintptr_t>(offset);
      if (to.strides.column == 1 && starts % sizeof(Word) == 0 && to.takes(cell, offset, kStrip)) {
        store_aligned(to.origin + offset, codes);
        terms += to.key != 0 ? weigh_word(codes, offset) : 0;
      } else {
        terms += write_singly(codes, cell, offset);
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
    WEIGHTCAST_ROLLED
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

  /// The thread whose strip begins a block writes its scale.
  [[nodiscard]] WEIGHTCAST_HOST_DEVICE std::uint64_t write_scales(unsigned thread,
                                                                  Scale own) const {
    const QuantisedOutput& to = window_.scales;
    const bool is_own = window_.task == Task::by_tile;
    std::uint64_t terms = 0;
    WEIGHTCAST_ROLLED
    for (unsigned index = thread; index < (is_own ? 1 : strips()); index += kThreadsPerBlock) {
      const Cell in_tile = FloatTile::cell_at(index, kStrip, rows_, false);
      const Cell cell = in_matrix(in_tile);
      const Cell block = block_of(cell);
      const std::int64_t offset = to.base + to.strides.offset_of(matrix_, block);
      if (!has(in_tile) || block.row * window_.block.row != cell.row ||
          block.column * window_.block.column != cell.column || !to.takes(block, offset)) {
        continue;
      }
      const float stored = (is_own ? own : scale_of(block)).stored;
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
  bool is_first_;
  unsigned rows_;  // of a whole tile
  unsigned matrix_;
  Cell corner_;
  Cell extent_;
};

/// The kernel's one argument, which holds its table. So a launch needs no upload, and no memory
/// that must outlive the call. CUDA allows 32,764 bytes of arguments since 12.1.
struct QuantiseLaunch {
  static constexpr unsigned kMostWindows = 64;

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
    WEIGHTCAST_SHARED FloatTile tile;
    TileQuantiser(windows[index], block.index() - (index == 0 ? 0 : ends[index - 1]), tile).run();
  }
};

static_assert(sizeof(QuantiseLaunch) <= 32'764);

}  // namespace weightcast::kernels
