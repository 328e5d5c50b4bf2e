// The arguments of the quantising kernel. Strides and offsets are in bytes.
#pragma once

#include <cstddef>
#include <cstdint>
#include <limits>

#include "kernels/float_tile.hpp"

namespace weightcast::kernels {

/// Where the elements of a stack of matrices lie.
struct StackStrides {
  std::int64_t matrix = 0;
  std::int64_t row = 0;
  std::int64_t column = 0;

  [[nodiscard]] WEIGHTCAST_HOST_DEVICE std::int64_t offset_of(unsigned in_matrix, Cell cell) const {
    return (in_matrix * matrix) + (cell.row * row) + (cell.column * column);
  }
};

/// Where a window's codes or scales go: to a box, which may hold only some of them.
struct QuantisedOutput {
  std::byte* origin = nullptr;  ///< of the box
  std::int64_t base = 0;        ///< the offset that the window's first element would have
  StackStrides strides = {};
  /// Only elements from the first of these cells up to the second are written.
  Cell from = {};
  Cell to = {};
  /// Likewise for their offsets, since a bucket holds a run of the box.
  std::int64_t begin = 0;
  std::int64_t end = 0;
  /// If the box is packed, the written bytes' digest terms count this many times.
  std::uint64_t key = 0;
  DType dtype{};

  [[nodiscard]] WEIGHTCAST_HOST_DEVICE bool is_wanted() const { return begin < end; }
  /// Whether it takes all `count` elements from `cell` on, of which the first is at `offset`.
  [[nodiscard]] WEIGHTCAST_HOST_DEVICE bool takes(Cell cell, std::int64_t offset,
                                                  unsigned count = 1) const {
    return cell.row >= from.row && cell.row < to.row && cell.column >= from.column &&
           cell.column + count <= to.column && offset >= begin && offset + count <= end;
  }
  /// Whether it takes none of them.
  [[nodiscard]] WEIGHTCAST_HOST_DEVICE bool misses(Cell cell, std::int64_t offset,
                                                   unsigned count) const {
    return cell.row < from.row || cell.row >= to.row || offset >= end ||
           offset + (count * strides.column) <= begin;
  }
};

/// One row of the kernel's table: a stack of floats that starts at the corner of a block.
struct QuantiseWindow {
  /// The side of a block that spans the matrix. No window has so long a side.
  static constexpr unsigned kAll = std::numeric_limits<std::int32_t>::max();

  enum class Task : std::uint8_t {
    find_largest,  ///< raises each element of `largest` to its block's largest magnitude
    by_largest,    ///< writes the outputs, with scales that follow from `largest`
    by_tile,       ///< writes the outputs of blocks that are tiles, and needs no `largest`
  };

  Task task{};
  DType held{};
  CodeRule rule = {};

  const std::byte* floats = nullptr;  ///< null if the task is to write only scales, `by_largest`
  StackStrides strides = {};
  unsigned matrices = 0;
  Cell extent = {};
  /// The sides of what one scale covers. Its width is whole strips, or `kAll`.
  Divisor block_rows = {};
  Divisor block_columns = {};

  std::byte* largest = nullptr;  ///< a float32 for each block
  StackStrides largest_strides = {};

  QuantisedOutput codes = {};
  QuantisedOutput scales = {};
  std::uint64_t* sum = nullptr;   ///< gains the outputs' digest terms, unless it is null
  std::uint64_t constant = 0;     ///< is added to it too
  std::uint64_t* flag = nullptr;  ///< a `NonFiniteFlag`, which starts as zero

  [[nodiscard]] WEIGHTCAST_HOST_DEVICE Cell tiles_in_matrix() const {
    const unsigned rows = FloatTile::rows_for(rule.weight);
    return {(extent.row + rows - 1) / rows,
            (extent.column + FloatTile::kColumns - 1) / FloatTile::kColumns};
  }
};

/// Says which element of a window is the first that is not finite. The greater flag wins.
struct NonFiniteFlag {
  /// Every float was finite, but an element of `largest` was not.
  static constexpr std::uint64_t kInLargest = 1;

  std::uint64_t bits;

  WEIGHTCAST_HOST_DEVICE static NonFiniteFlag at(std::uint64_t element, bool is_nan) {
    return {~((element << 1U) | (is_nan ? 1U : 0U))};
  }
  /// In row-major order.
  [[nodiscard]] std::int64_t element() const { return static_cast<std::int64_t>(~bits >> 1U); }
  [[nodiscard]] bool is_nan() const { return (~bits & 1U) != 0; }
};

}  // namespace weightcast::kernels
