// The parts of `weightcast._core`. Its stub, _core.pyi, documents them.
#pragma once

#include "python/core/calls.hpp"

namespace weightcast::python {

using py::literals::operator""_a;  // NOLINT(misc-unused-using-decls)

void bind_logging(py::module_& module);
void bind_tensors(py::module_& module);
void bind_shard_table(py::module_& module);
void bind_module_survey(py::module_& module);
void bind_layouts(py::module_& module);
void bind_models(py::module_& module);
void bind_worlds(py::module_& module);
void bind_mpi(py::module_& module);
void bind_broadcaster(py::module_& module);

}  // namespace weightcast::python
