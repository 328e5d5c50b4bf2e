#include "python/core/module.hpp"

PYBIND11_MODULE(_core, module) {
  namespace python = weightcast::python;
  pybind11::register_local_exception_translator(python::translate_error);
  python::bind_tensors(module);
  python::bind_layouts(module);
  python::bind_models(module);
  python::bind_worlds(module);
  python::bind_broadcaster(module);
}
