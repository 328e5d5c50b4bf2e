// Finds the boxes of the trainer's floats from which a parameter's codes and scales come.
#pragma once

#include <cstddef>
#include <vector>

#include "plan/recipe.hpp"
#include "weightcast/layout.hpp"

namespace weightcast::receiver {

/// Whole blocks of one float tensor, the crops of their quantisation that a parameter wants, and
/// where those go.
struct Feed {
  struct Place {
    std::size_t canonical;
    Shape at;  ///< as in Part
    /// How many of the crop's leading dimensions the canonical tensor has. The rest have size 1.
    std::size_t dims;
  };

  Part floats;
  plan::Derivation derivation;
  std::vector<Place> places = {};  ///< one for each crop

  /// The floats as they are held when the engine quantises them.
  [[nodiscard]] TensorSpec scratch() const {
    return {floats.tensor.name, derivation.recipe.encoding.dtype, floats.box.extent};
  }
};

/// Throws UsageError unless a derived part is a box of what its `Derived` describes.
void check_derived(const Part& part);

/// The floats on which a derived part depends.
[[nodiscard]] Box floats_of(const Part& part);

/// The feeds of a parameter's derived parts, which share no floats, or else those of all its parts
/// if its layout begins by quantising them. In that case, the places are in `prequantised()`.
[[nodiscard]] std::vector<Feed> feeds_of(const Parameter& parameter);

}  // namespace weightcast::receiver
