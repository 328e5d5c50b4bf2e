// Calls from Python into the library and back: who holds the GIL, and what becomes of exceptions.
//
// The library never runs with the GIL, since even copying a tensor may take it. Nor does it ever
// carry a Python exception, which waits here until the call that led to it has returned.
#pragma once

#include <pybind11/pybind11.h>

#include <exception>
#include <functional>
#include <memory>

#include "weightcast/error.hpp"

namespace weightcast::python {

namespace py = pybind11;

/// Runs `work` with the GIL released. If Python code that it called has raised, that is the cause
/// of the library's error. An interrupt, or an exception that the library only passed on, is raised
/// as itself.
void without_gil(const std::function<void()>& work);

/// Runs `work` from inside the library, on any thread. A Python exception becomes a C++ one.
void with_gil(const std::function<void()>& work);

/// Calls Python code that may take any time, such as a hook. The caller has the GIL.
[[nodiscard]] py::object call_python(py::handle callable, const py::tuple& arguments);

/// Has the interpreter's exit keep other threads from calling Python through the library.
void guard_exit();

/// These are for a call that goes on after errors, as a service does, inside `without_gil`. The
/// first needs the GIL. Its cause is what Python code has raised since `forget_failure`.
[[nodiscard]] py::object exception_with_cause(const Error& error);
void forget_failure();
[[nodiscard]] bool is_interrupted();

/// Whether the Python code that asks runs on a thread of the library's, and so is a hook.
[[nodiscard]] bool is_library_thread();

/// An `on_wait` that runs Python's signal handlers, and then `next` if there is one.
[[nodiscard]] std::function<void()> watching_signals(std::function<void()> next);

/// A reference that any thread may copy and drop. Make and use it with the GIL.
using Held = std::shared_ptr<PyObject>;
[[nodiscard]] Held hold(py::handle object);

/// Sets Python's error from one of the library's, and rethrows any other.
void translate_error(std::exception_ptr error);

/// A public name of the Python package.
[[nodiscard]] py::object from_package(const char* name);

}  // namespace weightcast::python
