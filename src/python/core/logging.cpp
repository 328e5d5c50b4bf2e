// Forwards the library's log to a Python function. _logging.py passes it on to `logging`.
#include <chrono>
#include <tuple>

#include "base/log.hpp"
#include "python/core/module.hpp"

namespace weightcast::python {
namespace {

void forward_log(const py::function& emit) {
  log::forward_to([held = hold(emit)](const log::Line& line) {
    with_gil([&] {
      const std::chrono::duration<double> time = line.time.time_since_epoch();
      const py::tuple arguments =
          py::make_tuple(line.is_warning, py::bytes(line.message), time.count());
      std::ignore = call_python(held.get(), arguments);
    });
  });
}

}  // namespace

void bind_logging(py::module_& module) { module.def("forward_log", &forward_log, "emit"_a); }

}  // namespace weightcast::python
