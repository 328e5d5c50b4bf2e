#include "python/core/calls.hpp"

#include <pthread.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <chrono>
#include <optional>
#include <stdexcept>
#include <string>
#include <thread>
#include <utility>

#include "base/log.hpp"
#include "python/core/convert.hpp"
#include "weightcast/error.hpp"

namespace weightcast::python {
namespace {

/// One call from Python into the library, and what Python code has raised beneath it.
struct Call {
  bool is_on_main_thread = false;
  py::object interrupt = {};
  py::object failure = {};  ///< the first; later ones tend to follow from it
  std::string failure_message = {};
};

thread_local Call* current_call = nullptr;
thread_local bool started_by_library = false;

std::atomic<bool> is_exiting = false;
thread_local bool runs_exit = false;
std::atomic<int> threads_in_python = 0;  // through `try_with_gil`

[[noreturn]] void sleep_forever() {
  while (true) {
    pause();
  }
}

/// Once it exits, Python before 3.13.8 unwinds any other thread that takes the GIL. That would free
/// objects without the GIL, and abort in a `catch (...)` or a destructor. This stops such a thread
/// instead, as later versions do. `work` must not throw.
void without_unwinding(const auto& work) {
  struct Trap {
    bool is_set = true;
    ~Trap() {
      if (is_set) {
        sleep_forever();
      }
    }
  } trap;
  work();
  trap.is_set = false;
}

/// Returns false, and does nothing, if it is too late to call Python. `work` must not throw.
bool try_with_gil(const auto& work) {
  ++threads_in_python;  // first, so that the exit either sees this thread or is seen by it
  const bool may_call = Py_IsInitialized() != 0 && (!is_exiting || runs_exit);
  if (may_call) {
    started_by_library |= PyGILState_GetThisThreadState() == nullptr;
    without_unwinding([&] {
      const PyGILState_STATE state = PyGILState_Ensure();
      work();
      PyGILState_Release(state);
    });
  }
  --threads_in_python;
  return may_call;
}

/// Delivers the log's last lines, and sends any later ones to standard error. It then gives the
/// library's threads a second to leave Python. Any that stay longer are inside `call_python`.
void begin_exit() {
  runs_exit = true;
  const py::gil_scoped_release released;
  log::flush(std::chrono::seconds(2));
  log::forward_to(nullptr);
  is_exiting = true;
  for (int waited = 0; waited < 1000 && threads_in_python > 0; ++waited) {
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
}

template <class Kind>
bool is(const Error& error) {
  return dynamic_cast<const Kind*>(&error) != nullptr;
}

const char* class_of(const Error& error) {
  using Class = std::pair<const char*, bool (*)(const Error&)>;
  static constexpr auto kDerivedFirst = std::to_array<Class>({
      {"DroppedError", is<DroppedError>},
      {"InDoubtError", is<InDoubtError>},
      {"LostRankError", is<LostRankError>},
      {"ChecksumError", is<ChecksumError>},
      {"TransportError", is<TransportError>},
      {"InternalError", is<InternalError>},
      {"OutOfMemoryError", is<OutOfMemoryError>},
      {"WeightsError", is<WeightsError>},
      {"MismatchError", is<MismatchError>},
      {"EngineError", is<EngineError>},
      {"HookError", is<HookError>},
      {"RankError", is<RankError>},
      {"AsleepError", is<AsleepError>},
      {"ClosedError", is<ClosedError>},
      {"PlanError", is<PlanError>},
      {"CheckpointError", is<CheckpointError>},
      {"ModelError", is<ModelError>},
      {"UsageError", is<UsageError>},
  });
  for (const auto& [name, matches] : kDerivedFirst) {
    if (matches(error)) {
      return name;
    }
  }
  return "Error";
}

std::optional<int> culprit_of(const std::exception& error) {
  const auto* blame = dynamic_cast<const RankError*>(&error);
  return blame && blame->rank() >= 0 ? std::optional(blame->rank()) : std::nullopt;
}

py::object exception_of(const Error& error, const Call& call = {}) {
  py::object exception = from_package(class_of(error))(write(std::string(error.what())));
  if (const std::optional<int> rank = culprit_of(error)) {
    exception.attr("rank") = *rank;
  }
  if (call.failure) {
    exception.attr("__cause__") = call.failure;
  }
  return exception;
}

[[noreturn]] void raise(py::handle exception) {
  py::set_error(py::type::handle_of(exception), exception);
  throw py::error_already_set();
}

py::object exception_of(const py::error_already_set& error) {
  if (error.trace()) {
    PyException_SetTraceback(error.value().ptr(), error.trace().ptr());
  }
  return error.value();
}

/// Notes the exception for the call in progress, and throws what the library should see of it.
[[noreturn]] void throw_into_library(const py::error_already_set& error) {
  const py::object exception = exception_of(error);
  auto message = py::str(exception).attr("encode")("utf-8", "backslashreplace").cast<std::string>();
  if (!error.matches(from_package("Error"))) {
    message = type_name(exception) + (message.empty() ? "" : ": ") + message;
  }
  if (current_call && !error.matches(PyExc_Exception)) {
    current_call->interrupt = exception;
  } else if (current_call && !current_call->failure) {
    current_call->failure = exception;
    current_call->failure_message = message;
  }

  if (error.matches(from_package("EngineError"))) {
    throw EngineError(-1, message);  // the library supplies the rank
  }
  if (error.matches(from_package("UsageError"))) {
    throw UsageError(message);
  }
  if (error.matches(from_package("ModelError"))) {
    throw ModelError(message);
  }
  throw std::runtime_error(message);
}

[[noreturn]] void raise_with_cause(const std::exception_ptr& thrown, const Call& call) {
  try {
    std::rethrow_exception(thrown);
  } catch (const std::exception& error) {
    if (error.what() == call.failure_message && !culprit_of(error)) {
      raise(call.failure);
    }
    const auto* ours = dynamic_cast<const Error*>(&error);
    if (!ours) {
      throw;
    }
    raise(exception_of(*ours, call));
  }
}

bool is_main_thread() {
  const py::object main = py::module_::import("threading").attr("main_thread")();
  return py::int_(PyThread_get_thread_ident()).equal(py::int_(main.attr("ident")));
}

}  // namespace

void without_gil(const std::function<void()>& work) {
  Call call{.is_on_main_thread = is_main_thread()};
  Call* const outer = std::exchange(current_call, &call);
  std::exception_ptr thrown;

  PyThreadState* const state = PyEval_SaveThread();
  try {
    work();
  } catch (const std::exception&) {
    thrown = std::current_exception();
  }
  // A call's lines come before its traceback, and survive an `os._exit` right after it.
  log::flush_unless_stuck(std::chrono::milliseconds(500));
  without_unwinding([&] { PyEval_RestoreThread(state); });
  current_call = outer;

  if (call.interrupt) {
    raise(call.interrupt);
  }
  if (thrown && call.failure) {
    raise_with_cause(thrown, call);
  }
  if (thrown) {
    std::rethrow_exception(thrown);
  }
}

void with_gil(const std::function<void()>& work) {
  std::exception_ptr thrown;
  const bool has_run = try_with_gil([&] {
    try {
      try {
        work();
      } catch (const py::error_already_set& error) {
        throw_into_library(error);
      }
    } catch (const std::exception&) {
      thrown = std::current_exception();
    }
  });
  if (!has_run) {
    throw ClosedError("Python is exiting, and can run no more hooks");
  }
  if (thrown) {
    std::rethrow_exception(thrown);
  }
}

py::object call_python(py::handle callable, const py::tuple& arguments) {
  PyObject* result = nullptr;
  without_unwinding([&] { result = PyObject_CallObject(callable.ptr(), arguments.ptr()); });
  if (is_exiting && !runs_exit) {  // the interpreter may end while the result is being read
    PyEval_SaveThread();
    --threads_in_python;
    sleep_forever();
  }
  if (result == nullptr) {
    throw py::error_already_set();
  }
  return py::reinterpret_steal<py::object>(result);
}

void guard_exit() {
  py::module_::import("atexit").attr("register")(py::cpp_function(&begin_exit));
  pthread_atfork(nullptr, nullptr, [] { threads_in_python = 0; });
}

py::object exception_with_cause(const Error& error) { return exception_of(error, *current_call); }

void forget_failure() {
  if (current_call->failure) {
    with_gil([] { std::exchange(current_call->failure, py::object()); });
  }
}

bool is_interrupted() { return static_cast<bool>(current_call->interrupt); }

bool is_library_thread() { return started_by_library; }

std::function<void()> watching_signals(std::function<void()> next) {
  return [next = std::move(next)] {
    if (current_call && current_call->is_on_main_thread) {
      with_gil([] {
        if (PyErr_CheckSignals() != 0) {
          const py::error_already_set error;
          current_call->interrupt = exception_of(error);  // whatever a handler raises
          throw_into_library(error);
        }
      });
    }
    if (next) {
      next();
    }
  };
}

Held hold(py::handle object) {
  return {object.inc_ref().ptr(), [](PyObject* held) { try_with_gil([=] { Py_DECREF(held); }); }};
}

void translate_error(std::exception_ptr error) {
  try {
    std::rethrow_exception(std::move(error));
  } catch (const Error& ours) {
    const py::object exception = exception_of(ours);
    py::set_error(py::type::handle_of(exception), exception);
  }
}

py::object from_package(const char* name) { return py::module_::import("weightcast").attr(name); }

}  // namespace weightcast::python
