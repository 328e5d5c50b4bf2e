// Conversions for what holds tensors. Both languages share a tensor's memory.
#pragma once

#include "python/core/descriptions.hpp"
#include "weightcast/layout.hpp"
#include "weightcast/shard.hpp"

namespace weightcast::python {

using NamedTensor = std::pair<std::string, at::Tensor>;
using SharedLayout = std::shared_ptr<const Layout>;

WEIGHTCAST_CONVERTER(at::Tensor);
WEIGHTCAST_CONVERTER(at::Device);
WEIGHTCAST_CONVERTER(NamedTensor);
WEIGHTCAST_CONVERTER(SharedLayout);

template <>
struct Converter<Shard> : Mirrored<Shard> {
  static constexpr auto kClass = "Shard";
  static constexpr std::tuple kFields{
      Field{"name", &Shard::name},     Field{"shape", &Shard::shape},
      Field{"offset", &Shard::offset}, Field{"view", &Shard::view},
      Field{"dtype", &Shard::dtype},   Field{"compute", &Shard::compute}};
};

/// Any iterable. That of a ShardTable is read without its Python objects.
WEIGHTCAST_CONVERTER(std::vector<Shard>);

template <>
struct Converter<Parameter> : Mirrored<Parameter> {
  static constexpr auto kClass = "Parameter";
  static constexpr std::tuple kFields{
      Field{"name", &Parameter::name}, Field{"canonical", &Parameter::canonical},
      Field{"runtime", &Parameter::runtime}, Field{"layout", &Parameter::layout}};

  static Parameter read(py::handle object);
};

}  // namespace weightcast::python
