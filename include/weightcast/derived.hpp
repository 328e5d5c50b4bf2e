// Lets an engine hold the tensors of a quantised checkpoint while its trainer offers floats.
#pragma once

#include <cstddef>
#include <string>
#include <unordered_map>
#include <vector>

#include "weightcast/layout.hpp"
#include "weightcast/quantisation.hpp"

namespace weightcast {

/// The codes, the scales or the global scale that quantising all of a float tensor gives. A part
/// may be any box of it. The trainer quantises where its shards hold whole blocks, and otherwise
/// the engine does; the bytes are the same.
///
/// `frozen`, `only`, the guards, `check()` and errors all name the trainer's float tensors. A
/// part's tensor has the dtype and shape that `outputs` gives, with or without last dimensions of
/// size 1. Partners are written together or frozen together.
struct Derived {
  TensorSpec source;  ///< a matrix or a stack of them, as the trainer declares it
  Quantisation quantisation;
  std::size_t output = 0;  ///< an index into `Quantisation::outputs`
  /// The tensors that share the source's global scale, as `k_proj` and `v_proj` do that of
  /// `q_proj`. The source may be among them. Stacks share a scale for each matrix.
  std::vector<TensorSpec> partners = {};
  bool transposed = false;  ///< the source's last two dimensions are exchanged first
};

/// Sets `Part::derived` in each part whose tensor is named in `derived`.
[[nodiscard]] Parameter derived_parameter(Parameter parameter,
                                          const std::unordered_map<std::string, Derived>& derived);

}  // namespace weightcast
