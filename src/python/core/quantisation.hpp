// The conversion of a quantisation.
#pragma once

#include "python/core/descriptions.hpp"
#include "weightcast/quantisation.hpp"

namespace weightcast::python {

/// A pair, with None for `Block::kAll`.
WEIGHTCAST_CONVERTER(Quantisation::Block);

/// For an enum that Python spells as a plain string.
template <class T>
struct Spelled : Named<T> {
  static py::object write(T value) {
    return py::str(Converter<T>::kNames.at(static_cast<int>(value)));
  }
};

template <>
struct Converter<Quantisation::Format> : Spelled<Quantisation::Format> {
  static constexpr std::array kNames{"fp8", "fp8_ue8m0", "int8", "int4", "mxfp8", "mxfp4", "nvfp4"};
};

template <>
struct Converter<Quantisation::Convention> : Spelled<Quantisation::Convention> {
  static constexpr std::array kNames{"compressed_tensors", "slime", "modelopt", "torchao"};
};

template <>
struct Converter<Quantisation> : Mirrored<Quantisation> {
  static constexpr auto kClass = "Quantisation";
  static constexpr std::tuple kFields{Field{"format", &Quantisation::format},
                                      Field{"block", &Quantisation::block},
                                      Field{"convention", &Quantisation::convention},
                                      Field{"scale_dtype", &Quantisation::scale_dtype}};
};

}  // namespace weightcast::python
