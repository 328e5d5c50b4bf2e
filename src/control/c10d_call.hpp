// What all code that calls c10d shares. c10d's own headers are slow to compile, and stay out.
#pragma once

#include <c10/util/Exception.h>
#include <c10/util/intrusive_ptr.h>

#include <cstdint>
#include <random>
#include <string>

namespace c10d {
class Store;
}  // namespace c10d

namespace weightcast::control {

/// An exception's message, without the stack trace that torch adds.
[[nodiscard]] inline std::string reason_for(const std::exception& error) {
  const auto* from_torch = dynamic_cast<const c10::Error*>(&error);
  return from_torch ? from_torch->what_without_backtrace() : error.what();
}

/// Names keys that no other process, and no earlier run, has used in a store.
[[nodiscard]] inline std::uint64_t fresh_id() {
  std::random_device entropy;
  return std::uniform_int_distribution<std::uint64_t>(1)(entropy);
}

}  // namespace weightcast::control
