// Calls from Python into the library and back: who holds the GIL, and what becomes of exceptions.
//
// The GIL is always released while the library runs, because its other threads may need the GIL
// even to copy a tensor. A Python exception never passes through the library: it is kept here, and
// raised once the call that led to it has returned.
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

/// Registers an exit hook, after which the library's threads can no longer call Python.
void guard_exit();

// The next three are for use inside `without_gil`, by a call that goes on after errors, as a
// service does.

/// Makes a Python exception whose cause is the first that Python code has raised since
/// `forget_failure`. The caller has the GIL.
[[nodiscard]] py::object exception_with_cause(const Error& error);
void forget_failure();
/// Whether Python code has raised KeyboardInterrupt, SystemExit or the like during this call.
[[nodiscard]] bool is_interrupted();

/// Whether the library started this thread, in which case the calling Python code is a hook.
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
