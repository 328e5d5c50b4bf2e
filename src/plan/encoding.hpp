// Describes how a trainer quantises a weight before sending it. Only shapes are here; src/layout
// has the formulas.
#pragma once

#include <cstdint>
#include <tuple>
#include <vector>

#include "base/codec.hpp"
#include "base/limits.hpp"
#include "weightcast/quantisation.hpp"
#include "weightcast/tensor.hpp"

namespace weightcast {

constexpr Quantisation::Format last_enumerator(Quantisation::Format /*unused*/) {
  return Quantisation::Format::nvfp4;
}
constexpr Quantisation::Convention last_enumerator(Quantisation::Convention /*unused*/) {
  return Quantisation::Convention::torchao;
}
auto fields(Is<Quantisation::Block> auto& it) { return std::tie(it.rows, it.columns); }
auto fields(Is<Quantisation> auto& it) {
  return std::tie(it.format, it.block, it.convention, it.scale_dtype);
}

namespace plan {

using Block = Quantisation::Block;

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
inline constexpr Block kChannel{1, Block::kAll};
inline constexpr Block kWholeMatrix{Block::kAll, Block::kAll};
inline constexpr Block kInt4Group{1, 32};
inline constexpr Block kInt4Word{1, 8};
inline constexpr Block kMxGroup{1, 32};
inline constexpr Block kNvfp4Group{1, 16};

/// The tensors that quantising makes of a weight, in the order of `Quantisation::outputs`.
enum class Output : std::uint8_t { values, scales, global_scale };

constexpr Output last_enumerator(Output /*unused*/) { return Output::global_scale; }

/// All that a trainer needs to know to give the bytes that an engine's quantiser would. The
/// functions assume that `quantisation.check()` passes.
struct Encoding {
  Quantisation quantisation;
  DType dtype = DType::bfloat16;  ///< to which the engine would cast the weight first

  [[nodiscard]] std::vector<Output> outputs() const;
  /// The elements that must be quantised together, once the matrix's largest magnitude is known.
  /// That is what one scale covers, or a single element if the matrix has only one scale.
  [[nodiscard]] Block block() const;
  /// Whether a matrix may end in a partial block.
  [[nodiscard]] bool may_be_ragged() const;
  /// Whether `box` is whole blocks of `outer`, which contains it and has two dimensions or more.
  [[nodiscard]] bool is_whole(const Box& box, const Box& outer) const;

  bool operator==(const Encoding&) const = default;
};

auto fields(Is<Encoding> auto& it) { return std::tie(it.quantisation, it.dtype); }

/// One of the tensors that an encoding makes of a weight.
struct Coding {
  using Output = plan::Output;

  Encoding encoding;
  Output output = Output::values;

  [[nodiscard]] DType dtype() const;
  /// The block of the weight that one element of this tensor represents.
  [[nodiscard]] Block step() const;
  /// Whether the tensor has one element for each matrix, which follows from the matrix's largest
  /// magnitude alone.
  [[nodiscard]] bool is_per_matrix() const { return step() == kWholeMatrix; }
  /// How many rows of this tensor one row of blocks gives. Those rows are computed together.
  [[nodiscard]] std::int64_t band_rows() const {
    return divide_up(encoding.block().rows, step().rows);
  }

  bool operator==(const Coding&) const = default;
};

}  // namespace plan
}  // namespace weightcast
