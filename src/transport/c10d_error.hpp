#pragma once

#include <c10/util/Exception.h>

#include <string>

namespace weightcast::transport {

/// An exception's message, without the stack trace that torch adds.
[[nodiscard]] inline std::string reason_for(const std::exception& error) {
  const auto* from_torch = dynamic_cast<const c10::Error*>(&error);
  return from_torch ? from_torch->what_without_backtrace() : error.what();
}

}  // namespace weightcast::transport
