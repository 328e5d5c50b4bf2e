#include "receiver/unrounded.hpp"

#include <algorithm>

#include "base/tensor.hpp"

namespace weightcast::receiver {

void add_rounded(const plan::Manifest& trainer, Rounded& rounded) {
  for (const plan::Manifest::Entry& entry : trainer.entries) {
    if (entry.held && entry.tensor.dtype != DType::float32) {
      rounded.emplace(entry.tensor.name, entry.tensor.dtype);
    }
  }
}

bool has_narrow_floats(const std::vector<Parameter>& parameters) {
  const auto is_narrow = [](const LocalTensor& tensor) {
    const DType dtype = tensor.spec.dtype;
    return dtype == DType::float8_e4m3fn || dtype == DType::float8_e5m2 ||
           (is_wide_float(dtype) && dtype != DType::float32);
  };
  return std::ranges::any_of(parameters, [&](const Parameter& parameter) {
    return std::ranges::any_of(parameter.canonical, is_narrow);
  });
}

}  // namespace weightcast::receiver
