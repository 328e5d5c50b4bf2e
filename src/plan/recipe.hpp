// Maps boxes of a float tensor to boxes of its codes and scales, and back.
#pragma once

#include <tuple>
#include <vector>

#include "plan/encoding.hpp"

namespace weightcast::plan {

/// The least box of whole blocks that contains `box`, in a tensor of `shape`.
[[nodiscard]] Box rounded_out(Box box, Block block, const Shape& shape);
/// A box of whole blocks, with one element for each.
[[nodiscard]] Box in_blocks(const Box& box, Block block);
/// The inverse of `in_blocks`, in a tensor of `shape`.
[[nodiscard]] Box in_elements(Box box, Block block, const Shape& shape);

/// How floats become codes and scales. An output has as many dimensions as the floats.
struct Recipe {
  Encoding encoding;
  bool transposed = false;  ///< the floats' last two dimensions are exchanged first

  /// Converts between the floats' coordinates and the quantiser's, in either direction.
  [[nodiscard]] Shape oriented(Shape shape) const;
  [[nodiscard]] Box oriented(const Box& box) const {
    return {oriented(box.offset), oriented(box.extent)};
  }
  /// The floats that one rank must hold together to quantise any of them. For a format with a
  /// global scale, that is the whole matrix.
  [[nodiscard]] Block span() const;
  /// Whether `box` is whole spans of `outer`, which contains it.
  [[nodiscard]] bool is_whole(const Box& box, const Box& outer) const;

  [[nodiscard]] Coding coding(Output output) const { return {encoding, output}; }
  /// The box of an output that whole spans of floats give.
  [[nodiscard]] Box output_of(Output output, const Box& floats) const;
  /// The whole spans, in floats of `shape`, on which a box of an output depends.
  [[nodiscard]] Box floats_of(Output output, const Box& box, const Shape& shape) const;

  bool operator==(const Recipe&) const = default;
};

/// A box of one of the outputs that quantising a box of floats gives.
struct Crop {
  Output output = Output::values;
  Box box;

  bool operator==(const Crop&) const = default;
};

/// What an engine wants in place of a box of floats. Blocks start at the origin of that box.
struct Derivation {
  Recipe recipe;
  std::vector<Crop> crops;
  /// It shares a global scale with the manifest's previous entry. Both are then whole matrices.
  bool is_partner = false;

  bool operator==(const Derivation&) const = default;
};

auto fields(Is<Recipe> auto& it) { return std::tie(it.encoding, it.transposed); }
auto fields(Is<Crop> auto& it) { return std::tie(it.output, it.box); }
auto fields(Is<Derivation> auto& it) { return std::tie(it.recipe, it.crops, it.is_partner); }

/// The whole matrices of a tensor of `shape` that have the same places in its stack as `box`.
[[nodiscard]] Box matrices_at(const Box& box, const Shape& shape);

}  // namespace weightcast::plan
