// A walk over an nn.Module that is quick enough for every update. _survey.py says what it is for.
#include <cstdint>
#include <memory>

#include "python/core/module.hpp"

namespace weightcast::python {
namespace {

class ModuleSurvey {
 public:
  explicit ModuleSurvey(py::handle before_reading) : before_reading_(before_reading) {}

  py::tuple of(py::handle model) {
    visit(model);
    return py::make_tuple(tensors_, is_comparable_ ? py::object(py::int_(digest_)) : py::none());
  }

 private:
  void visit(py::handle module) {  // NOLINT(misc-no-recursion)
    const py::object own = attributes_of(module);
    if (PyDict_GET_SIZE(dict_in(own, pre_hooks_)) != 0 && !before_reading_(module).cast<bool>()) {
      is_comparable_ = false;
    }
    mix(PyDict_GET_SIZE(own.ptr()));
    mix(PyDict_GET_SIZE(dict_in(own, hooks_)));
    const auto take = [&](py::handle tensor) {
      mix(reinterpret_cast<std::intptr_t>(Py_TYPE(tensor.ptr())));
      mix(PyDict_GET_SIZE(attributes_of(tensor).ptr()));
      tensors_.append(tensor);
    };
    for_each(dict_in(own, parameters_), take);
    if (PyObject* const buffers = dict_in(own, buffers_); PyDict_GET_SIZE(buffers) != 0) {
      for_each(buffers, take);
      mix(py::hash(py::frozenset(module.attr("_non_persistent_buffers_set"))));
    }
    if (Py_EnterRecursiveCall(" in a model that contains itself") != 0) {
      throw py::error_already_set();
    }
    const std::unique_ptr<void, void (*)(void*)> level(this,
                                                       [](void*) { Py_LeaveRecursiveCall(); });
    for_each(dict_in(own, modules_), [&](py::handle child) { visit(child); });
  }

  /// Notes each name, and gives each value but None to `take`.
  void for_each(PyObject* dict, const auto& take) {              // NOLINT(misc-no-recursion)
    const auto held = py::reinterpret_borrow<py::object>(dict);  // a hook may replace it
    mix(PyDict_GET_SIZE(dict));
    PyObject* name = nullptr;
    PyObject* value = nullptr;
    for (Py_ssize_t at = 0; PyDict_Next(dict, &at, &name, &value) != 0;) {
      mix(PyObject_Hash(name) + (value == Py_None ? 1 : 0));
      if (value != Py_None) {
        take(py::reinterpret_borrow<py::object>(value));
      }
    }
  }

  static py::object attributes_of(py::handle object) {
    PyObject* const dict = PyObject_GenericGetDict(object.ptr(), nullptr);
    if (dict == nullptr) {
      throw py::error_already_set();
    }
    return py::reinterpret_steal<py::object>(dict);
  }

  /// What is no dict, as in TorchScript, counts as empty and makes the survey incomparable.
  PyObject* dict_in(const py::object& own, const py::object& key) {
    PyObject* const found = PyDict_GetItem(own.ptr(), key.ptr());
    if (found != nullptr && PyDict_Check(found)) {
      return found;
    }
    is_comparable_ = false;
    return empty_.ptr();
  }

  void mix(std::int64_t value) {
    digest_ = (digest_ ^ static_cast<std::uint64_t>(value)) * 0x9e3779b97f4a7c15U;
    digest_ ^= digest_ >> 32U;
  }

  static py::object key(const char* text) {
    return py::reinterpret_steal<py::object>(PyUnicode_InternFromString(text));
  }

  py::object parameters_ = key("_parameters");
  py::object buffers_ = key("_buffers");
  py::object modules_ = key("_modules");
  py::object pre_hooks_ = key("_state_dict_pre_hooks");
  py::object hooks_ = key("_state_dict_hooks");
  py::dict empty_;

  py::handle before_reading_;
  py::list tensors_;
  std::uint64_t digest_ = 1;
  bool is_comparable_ = true;
};

}  // namespace

void bind_module_survey(py::module_& module) {
  module.def(
      "survey_module",
      [](py::handle model, py::handle before_reading) {
        return ModuleSurvey(before_reading).of(model);
      },
      "model"_a, "before_reading"_a);
}

}  // namespace weightcast::python
