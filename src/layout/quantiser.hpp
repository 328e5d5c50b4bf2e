// Splits a quantising layout into the trainer's half, before the transfer, and the engine's half.
#pragma once

#include <memory>
#include <optional>

#include "plan/encoding.hpp"
#include "weightcast/layout.hpp"

namespace weightcast::layouts {

/// A layout as two steps: quantising, and then a layout for the values and their scales.
struct Split {
  plan::Encoding::Format format;
  std::shared_ptr<const Layout> rest;
};

/// A built-in layout that may begin by quantising. A user's layout always gets canonical tensors.
class Splittable : public Layout {
 public:
  [[nodiscard]] virtual std::optional<Split> split() const = 0;
};

[[nodiscard]] std::optional<Split> split_of(const Layout& layout);

/// How a trainer can quantise the parameter's parts, if each is whole blocks of it.
[[nodiscard]] std::optional<plan::Encoding> encoding_of(const Parameter& parameter);

/// For a parameter with an encoding: the same runtime tensors, made from the values and the scales.
/// Those are its canonical tensors, which list no parts.
[[nodiscard]] Parameter prequantised(const Parameter& parameter);

/// Writes the values or the scales of `weight`, a matrix of whole blocks in the encoding's dtype.
/// Making the scales waits for a GPU, and gives false if an element is not finite.
[[nodiscard]] bool quantise(plan::Coding coding, const at::Tensor& weight, const at::Tensor& to);

/// `quantise` for each family of formats, on stacks of matrices.
[[nodiscard]] bool quantise_fp8(plan::Coding coding, const at::Tensor& weight,
                                const at::Tensor& to);
[[nodiscard]] bool quantise_int4(plan::Coding coding, const at::Tensor& weight,
                                 const at::Tensor& to);

}  // namespace weightcast::layouts
