// Splits a quantising layout into the quantiser, which either side may run, and the rest.
#pragma once

#include <memory>
#include <optional>

#include "layout/formats.hpp"
#include "plan/encoding.hpp"
#include "weightcast/layout.hpp"

namespace weightcast::layouts {

/// A layout as two steps: quantising, and then a layout for the values and their scales.
struct Split {
  Quantisation quantisation;
  std::shared_ptr<const Layout> rest;
};

/// A built-in layout that may begin by quantising. A user's layout always gets canonical tensors.
class Splittable : public Layout {
 public:
  [[nodiscard]] virtual std::optional<Split> split() const = 0;
};

[[nodiscard]] std::optional<Split> split_of(const Layout& layout);

/// How the layout quantises the parameter's parts, if each can be quantised by itself.
[[nodiscard]] std::optional<plan::Encoding> encoding_of(const Parameter& parameter);

/// For a parameter with an encoding: the same runtime tensors, made from the values and the scales.
/// Those are its canonical tensors, which list no parts.
[[nodiscard]] Parameter prequantised(const Parameter& parameter);

}  // namespace weightcast::layouts
