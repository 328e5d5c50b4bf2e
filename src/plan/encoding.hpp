// Describes how a trainer quantises a weight before sending it. Only shapes are here; src/layout
// has the formulas.
#pragma once

#include <cstdint>
#include <tuple>

#include "base/codec.hpp"
#include "base/limits.hpp"
#include "weightcast/tensor.hpp"

namespace weightcast::plan {

/// The elements of a matrix that belong together, such as those with one scale.
struct Block {
  std::int64_t rows = 1;
  std::int64_t columns = 1;
};

[[nodiscard]] constexpr std::int64_t divide_up(std::int64_t count, std::int64_t step) {
  return (count + step - 1) / step;
}

/// The rows and columns of a matrix, or of each matrix in a stack.
[[nodiscard]] inline std::int64_t rows_of(const Shape& shape) { return shape[shape.size() - 2]; }
[[nodiscard]] inline std::int64_t columns_of(const Shape& shape) { return shape[shape.size() - 1]; }

/// `shape` with one element for each block, partial blocks included. Given the index of a block's
/// first element, it returns the index of that block.
[[nodiscard]] Shape in_blocks(Shape shape, Block block);

inline constexpr Block kFp8Block{kFp8BlockSide, kFp8BlockSide};
inline constexpr Block kInt4Group{1, 32};
inline constexpr Block kInt4Word{1, 8};

/// All that a trainer needs to know to give the bytes that an engine's quantiser would.
struct Encoding {
  enum class Format : std::uint8_t { fp8_block, fp8_block_ue8m0, fp8_channel, int4 };

  Format format = Format::fp8_block;
  DType dtype = DType::bfloat16;  ///< to which the engine would cast the weight first

  /// The block that one scale covers. A per-channel block is wider than any matrix.
  [[nodiscard]] Block block() const;
  /// Whether `box` is whole blocks of `outer`, which contains it and has two dimensions or more.
  [[nodiscard]] bool is_whole(const Box& box, const Box& outer) const;

  bool operator==(const Encoding&) const = default;
};

constexpr Encoding::Format last_enumerator(Encoding::Format /*unused*/) {
  return Encoding::Format::int4;
}
auto fields(Is<Encoding> auto& it) { return std::tie(it.format, it.dtype); }

/// One of the two tensors that an encoding makes of a weight.
struct Coding {
  enum class Output : std::uint8_t { values, scales };  ///< in the order of the runtime tensors

  Encoding encoding;
  Output output = Output::values;

  [[nodiscard]] DType dtype() const;
  /// The block of the weight that one element of this tensor represents.
  [[nodiscard]] Block step() const;
  /// How many rows of this tensor one row of blocks gives. Those rows are computed together.
  [[nodiscard]] std::int64_t band_rows() const { return encoding.block().rows / step().rows; }

  bool operator==(const Coding&) const = default;
};

}  // namespace weightcast::plan
