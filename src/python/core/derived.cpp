// The conversion of what a derived part is made from.
#include "weightcast/derived.hpp"

#include "python/core/quantisation.hpp"

namespace weightcast::python {

template <>
struct Converter<Derived> : Mirrored<Derived> {
  static constexpr auto kClass = "Derived";
  static constexpr std::tuple kFields{
      Field{"source", &Derived::source}, Field{"quantisation", &Derived::quantisation},
      Field{"output", &Derived::output}, Field{"partners", &Derived::partners},
      Field{"transposed", &Derived::transposed}};
};

using SharedDerived = std::shared_ptr<const Derived>;

SharedDerived Converter<SharedDerived>::read(py::handle object) {
  return object.is_none() ? nullptr
                          : std::make_shared<const Derived>(python::read<Derived>(object));
}

py::object Converter<SharedDerived>::write(const SharedDerived& value) {
  return value ? python::write(*value) : py::none();
}

}  // namespace weightcast::python
