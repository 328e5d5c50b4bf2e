// Conversions for what holds no tensor, and so needs no header of torch's.
#pragma once

#include "python/core/convert.hpp"
#include "weightcast/tensor.hpp"
#include "weightcast/world.hpp"

namespace weightcast::python {

[[nodiscard]] bool is_tensor(py::handle object);

WEIGHTCAST_CONVERTER(DType);
WEIGHTCAST_CONVERTER(Shape);

template <>
struct Converter<World> : Wrapped<World> {};

template <>
struct Converter<Role> : Named<Role> {
  static constexpr auto kClass = "Role";
  static constexpr std::array kNames{"other",           "projection",   "latent_up",
                                     "experts_gate_up", "experts_down", "scale"};
};

template <>
struct Converter<Box> : Mirrored<Box> {
  static constexpr auto kClass = "Box";
  static constexpr std::tuple kFields{Field{"offset", &Box::offset}, Field{"extent", &Box::extent}};
};

template <>
struct Converter<TensorSpec> : Mirrored<TensorSpec> {
  static constexpr auto kClass = "TensorSpec";
  static constexpr std::tuple kFields{Field{"name", &TensorSpec::name},
                                      Field{"dtype", &TensorSpec::dtype},
                                      Field{"shape", &TensorSpec::shape}};
};

/// None is null.
WEIGHTCAST_CONVERTER(std::shared_ptr<const Derived>);

template <>
struct Converter<Part> : Mirrored<Part> {
  static constexpr auto kClass = "Part";
  static constexpr std::tuple kFields{Field{"tensor", &Part::tensor}, Field{"box", &Part::box},
                                      Field{"at", &Part::at}, Field{"derived", &Part::derived}};
};

template <>
struct Converter<LatentHead> : Mirrored<LatentHead> {
  static constexpr auto kClass = "LatentHead";
  static constexpr std::tuple kFields{Field{"key_rows", &LatentHead::key_rows},
                                      Field{"value_rows", &LatentHead::value_rows}};
};

template <>
struct Converter<LocalTensor> : Mirrored<LocalTensor> {
  static constexpr auto kClass = "LocalTensor";
  static constexpr std::tuple kFields{
      Field{"spec", &LocalTensor::spec}, Field{"parts", &LocalTensor::parts},
      Field{"padding", &LocalTensor::padding}, Field{"role", &LocalTensor::role},
      Field{"head", &LocalTensor::head}};
};

}  // namespace weightcast::python
