#include "python/core/convert.hpp"

#include "base/text.hpp"
#include "python/core/descriptions.hpp"

namespace weightcast::python {
namespace {

py::object checked(PyObject* result) {
  if (!result) {
    throw py::error_already_set();
  }
  return py::reinterpret_steal<py::object>(result);
}

bool is_text(py::handle object) {
  return py::isinstance<py::str>(object) || py::isinstance<py::bytes>(object);
}

}  // namespace

std::string type_name(py::handle object) {
  return py::type::handle_of(object).attr("__name__").cast<std::string>();
}

void refuse(py::handle object, std::string_view expected) {
  throw UsageError(text("expected ", expected, ", not ", type_name(object)));
}

void refuse_number(std::int64_t number) { throw UsageError(text(number, " is out of range")); }

py::iterator iterate(py::handle object) {
  if (is_text(object) || is_tensor(object) ||
      (!Py_TYPE(object.ptr())->tp_iter && PySequence_Check(object.ptr()) == 0)) {
    refuse(object, "a list or another iterable");
  }
  return py::iter(object);
}

std::size_t choose(py::handle object, const std::vector<const char*>& names) {
  const auto name = read<std::string>(object);
  std::string choices;
  for (std::size_t i = 0; i < names.size(); ++i) {
    if (name == names[i]) {
      return i;
    }
    choices += text(i == 0 ? "" : ", ", names[i]);
  }
  throw UsageError(text("'", name, "' is not one of ", choices));
}

void check_has_run(py::handle result, bool discarded) {
  if (PyCoro_CheckExact(result.ptr())) {
    result.attr("close")();
    throw UsageError("it returned a coroutine, which nobody awaits; give a plain function");
  }
  if (discarded && PyGen_CheckExact(result.ptr())) {
    throw UsageError("it returned a generator, which nobody runs; give a plain function");
  }
}

bool Converter<bool>::read(py::handle object) {
  if (!PyBool_Check(object.ptr())) {
    refuse(object, "a bool");
  }
  return object.ptr() == Py_True;
}

py::object Converter<bool>::write(const bool& value) { return py::bool_(value); }

std::int64_t Converter<std::int64_t>::read(py::handle object) {
  if (PyIndex_Check(object.ptr()) == 0) {
    refuse(object, "an int");
  }
  int overflow = 0;
  const std::int64_t number =
      PyLong_AsLongLongAndOverflow(checked(PyNumber_Index(object.ptr())).ptr(), &overflow);
  if (overflow != 0) {
    throw UsageError("the number does not fit in 64 bits");
  }
  return number;
}

py::object Converter<std::int64_t>::write(const std::int64_t& value) { return py::int_(value); }

Seconds Converter<Seconds>::read(py::handle object) {
  if (PyNumber_Check(object.ptr()) == 0) {
    refuse(object, "a number of seconds");
  }
  return Seconds(checked(PyNumber_Float(object.ptr())).cast<double>());
}

py::object Converter<Seconds>::write(const Seconds& value) { return py::float_(value.count()); }

std::string Converter<std::string>::read(py::handle object) {
  if (!py::isinstance<py::str>(object)) {
    refuse(object, "a str");
  }
  return py::reinterpret_borrow<py::str>(object);
}

py::object Converter<std::string>::write(const std::string& value) {
  return checked(PyUnicode_DecodeUTF8(value.data(), std::ssize(value), "backslashreplace"));
}

std::filesystem::path Converter<std::filesystem::path>::read(py::handle object) {
  if (!is_text(object) && !py::hasattr(object, "__fspath__")) {
    refuse(object, "a path");
  }
  auto path = py::module_::import("os").attr("fsencode")(object).cast<std::string>();
  if (path.find('\0') != std::string::npos) {
    throw UsageError("the path has a NUL in it");
  }
  return path;
}

Shape Converter<Shape>::read(py::handle object) {
  return python::read<std::vector<std::int64_t>>(object);
}

py::object Converter<Shape>::write(const Shape& value) {
  py::tuple sizes(value.size());
  for (std::size_t dim = 0; dim < value.size(); ++dim) {
    sizes[dim] = value[dim];
  }
  return sizes;
}

}  // namespace weightcast::python
