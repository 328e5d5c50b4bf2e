#include "python/core/module.hpp"

#include <algorithm>
#include <string>
#include <utility>
#include <vector>

#include "base/log.hpp"
#include "cli/run.hpp"

namespace weightcast::python {
namespace {

int run_command(const py::list& arguments) {
  std::vector<std::string> words;
  for (const py::handle argument : arguments) {
    words.push_back(argument.cast<std::string>());
  }
  std::vector<const char*> argv(words.size());
  std::ranges::transform(words, argv.begin(), [](const auto& word) { return word.c_str(); });
  const py::gil_scoped_release released;
  // The command logs to standard error, as it does when it is a program of its own.
  log::Handler handler = log::forward_to(nullptr);
  const int status = cli::run(static_cast<int>(argv.size()), argv.data());
  log::forward_to(std::move(handler));
  return status;
}

}  // namespace
}  // namespace weightcast::python

PYBIND11_MODULE(_core, module) {
  namespace python = weightcast::python;
  pybind11::register_local_exception_translator(python::translate_error);
  python::guard_exit();
  python::bind_logging(module);
  python::bind_tensors(module);
  python::bind_shard_table(module);
  python::bind_module_survey(module);
  python::bind_layouts(module);
  python::bind_models(module);
  python::bind_worlds(module);
  python::bind_mpi(module);
  python::bind_broadcaster(module);
  module.def("run_command", &python::run_command, pybind11::arg("arguments"));
}
