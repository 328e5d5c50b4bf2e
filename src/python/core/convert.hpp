// Conversions between Python objects and the library's values. A struct is a dataclass in Python,
// and is copied field by field. A value of the wrong type is a UsageError that names its field.
//
// pybind11's own casters are not used: they cannot say which field is wrong, and cost more to
// build.
#pragma once

#include <array>
#include <concepts>
#include <filesystem>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <tuple>
#include <utility>
#include <vector>

#include "python/core/calls.hpp"
#include "weightcast/error.hpp"
#include "weightcast/options.hpp"

namespace weightcast::python {

/// Has `T read(py::handle)` and `py::object write(const T&)`, or whichever is needed.
template <class T>
struct Converter;

template <class T>
[[nodiscard]] T read(py::handle object) {
  return Converter<T>::read(object);
}

template <class T>
[[nodiscard]] py::object write(const T& value) {
  return Converter<T>::write(value);
}

/// Declares conversions that a source file defines.
#define WEIGHTCAST_CONVERTER(...)                      \
  template <>                                          \
  struct Converter<__VA_ARGS__> {                      \
    static __VA_ARGS__ read(py::handle object);        \
    static py::object write(const __VA_ARGS__& value); \
  }

WEIGHTCAST_CONVERTER(bool);
WEIGHTCAST_CONVERTER(std::int64_t);
WEIGHTCAST_CONVERTER(Seconds);
WEIGHTCAST_CONVERTER(std::string);
WEIGHTCAST_CONVERTER(std::filesystem::path);

[[nodiscard]] std::string type_name(py::handle object);
[[noreturn]] void refuse(py::handle object, std::string_view expected);
[[noreturn]] void refuse_number(std::int64_t number);
/// Refuses a string or a tensor, which Python would iterate although a list of them was meant.
[[nodiscard]] py::iterator iterate(py::handle object);
[[nodiscard]] std::size_t choose(py::handle object, const std::vector<const char*>& names);
/// Refuses a coroutine, or a generator that is `discarded`, whose body would never run.
void check_has_run(py::handle result, bool discarded);

/// Reads `object`, and puts `where` before any complaint.
template <class T>
[[nodiscard]] T read_at(py::handle object, const auto&... where) {
  try {
    return Converter<T>::read(object);
  } catch (const UsageError& error) {
    throw UsageError((std::string() + ... + where) + ": " + error.what());
  }
}

template <std::integral T>
struct Converter<T> {
  static T read(py::handle object) {
    const auto number = python::read<std::int64_t>(object);
    if (!std::in_range<T>(number)) {
      refuse_number(number);
    }
    return static_cast<T>(number);
  }
  static py::object write(T value) { return py::int_(value); }
};

template <class T>
struct Converter<std::optional<T>> {
  static std::optional<T> read(py::handle object) {
    return object.is_none() ? std::nullopt : std::optional(python::read<T>(object));
  }
  static py::object write(const std::optional<T>& value) {
    return value ? python::write(*value) : py::none();
  }
};

template <class T>
struct Converter<std::vector<T>> {
  static std::vector<T> read(py::handle object) {
    std::vector<T> values;
    for (const py::handle item : iterate(object)) {
      values.push_back(python::read<T>(item));
    }
    return values;
  }
  static py::object write(const std::vector<T>& values) {
    py::list list;
    for (const T& value : values) {
      list.append(python::write(value));
    }
    return list;
  }
};

/// Passes through untouched.
template <>
struct Converter<Held> {
  static Held read(py::handle object) { return hold(object); }
  static py::object write(const Held& value) {
    return py::reinterpret_borrow<py::object>(value.get());
  }
};

/// For a class that pybind11 wraps, and whose copies are cheap.
template <class T>
struct Wrapped {
  static T read(py::handle object) {
    if (!py::isinstance<T>(object)) {
      refuse(object, "a " + py::type::of<T>().attr("__name__").template cast<std::string>());
    }
    return object.cast<const T&>();
  }
  static py::object write(const T& value) { return py::cast(T(value)); }
};

/// For an enum whose `Converter` has `kNames`, in order. It is written as the StrEnum `kClass`.
template <class T>
struct Named {
  static T read(py::handle object) {
    const auto& names = Converter<T>::kNames;
    return static_cast<T>(choose(object, {names.begin(), names.end()}));
  }
  static py::object write(T value) {
    return from_package(Converter<T>::kClass)(Converter<T>::kNames.at(static_cast<int>(value)));
  }
};

template <class Struct, class T>
struct Field {
  const char* name;
  T Struct::* member;
};
template <class Struct, class T>
Field(const char*, T Struct::*) -> Field<Struct, T>;

/// For a struct whose `Converter` has `kFields`, named as those of the dataclass `kClass`.
template <class Struct>
struct Mirrored {
  static Struct read(py::handle object) {
    if (!py::isinstance(object, dataclass())) {
      refuse(object, std::string("a weightcast.") + Converter<Struct>::kClass);
    }
    Struct value;
    std::apply([&](const auto&... field) { (read_field(object, field, value), ...); },
               Converter<Struct>::kFields);
    return value;
  }
  static py::object write(const Struct& value) {
    const py::dict fields;
    std::apply(
        [&](const auto&... field) {
          ((fields[field.name] = python::write(value.*field.member)), ...);
        },
        Converter<Struct>::kFields);
    return dataclass()(**fields);
  }

 private:
  template <class T>
  static void read_field(py::handle object, const Field<Struct, T>& field, Struct& value) {
    value.*field.member =
        read_at<T>(py::getattr(object, field.name), Converter<Struct>::kClass, ".", field.name);
  }

  static py::handle dataclass() {
    static py::handle found;  // guarded by the GIL, and never released
    if (!found) {
      found = from_package(Converter<Struct>::kClass).release();
    }
    return found;
  }
};

/// Calls a Python callable from inside the library.
template <class Result>
Result call_back(const Held& callable, const auto&... arguments) {
  const auto call = [&] {
    py::object result = call_python(callable.get(), py::make_tuple(write(arguments)...));
    check_has_run(result, std::is_void_v<Result>);
    return result;
  };
  if constexpr (std::is_void_v<Result>) {
    with_gil(call);
  } else {
    std::optional<Result> result;
    with_gil([&] { result = read_at<Result>(call(), "its result"); });
    return std::move(*result);
  }
}

template <class>
using Object = py::handle;

/// What pybind11 binds for `function`: it converts the arguments, runs it without the GIL, and
/// converts the result.
template <class Result, class... Argument>
auto bridge(std::function<Result(Argument...)> function) {
  return [function = std::move(function)](Object<Argument>... objects) -> py::object {
    std::tuple<std::decay_t<Argument>...> arguments{read<std::decay_t<Argument>>(objects)...};
    if constexpr (std::is_void_v<Result>) {
      without_gil([&] { std::apply(function, std::move(arguments)); });
      return py::none();
    } else {
      std::optional<std::decay_t<Result>> result;
      without_gil([&] { result.emplace(std::apply(function, std::move(arguments))); });
      return write(*result);
    }
  };
}

auto bridge(auto function) { return bridge(std::function(std::move(function))); }

template <class Result, class Self, class... Argument>
auto bridge(Result (Self::*method)(Argument...) const) {
  return bridge(std::function<Result(const Self&, Argument...)>(method));
}

/// None is the empty function.
template <class Result, class... Argument>
struct Converter<std::function<Result(Argument...)>> {
  static std::function<Result(Argument...)> read(py::handle object) {
    if (object.is_none()) {
      return {};
    }
    if (PyCallable_Check(object.ptr()) == 0) {
      refuse(object, "a callable");
    }
    return [callable = hold(object)](Argument... arguments) {
      return call_back<Result>(callable, arguments...);
    };
  }
  static py::object write(const std::function<Result(Argument...)>& function) {
    return function ? py::object(py::cpp_function(bridge(function))) : py::none();
  }
};

}  // namespace weightcast::python
