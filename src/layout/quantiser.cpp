#include "layout/quantiser.hpp"

#include <algorithm>

#include "layout/matrices.hpp"
#include "plan/boxes.hpp"

namespace weightcast::layouts {

using plan::Coding;
using plan::Encoding;

std::optional<Split> split_of(const Layout& layout) {
  const auto* splittable = dynamic_cast<const Splittable*>(&layout);
  return splittable != nullptr ? splittable->split() : std::nullopt;
}

std::optional<Encoding> encoding_of(const Parameter& parameter) {
  const std::optional<Split> split = split_of(*parameter.layout);
  // Padding has scales too, which no trainer would make.
  if (!split || !parameter.canonical.at(0).padding.empty()) {
    return std::nullopt;
  }
  const LocalTensor& weight = parameter.canonical[0];
  const Encoding encoding{split->quantisation, weight.spec.dtype};
  const auto is_whole = [&](const Part& part) {
    return !part.derived && part.box.extent.size() >= 2 &&
           encoding.is_whole(plan::local_box(part), Box::whole(weight.spec.shape));
  };
  return std::ranges::all_of(weight.parts, is_whole) ? std::optional(encoding) : std::nullopt;
}

Parameter prequantised(const Parameter& parameter) {
  const Split split = split_of(*parameter.layout).value();
  const TensorSpec& weight = parameter.canonical.at(0).spec;
  Parameter result{parameter.name, {}, parameter.runtime, split.rest};
  for (const Coding::Output output : {Coding::Output::values, Coding::Output::scales}) {
    const Coding coding{{split.quantisation, weight.dtype}, output};
    result.canonical.push_back(
        {{weight.name, coding.dtype(), in_blocks(weight.shape, coding.step())}, {}});
  }
  return result;
}

}  // namespace weightcast::layouts
