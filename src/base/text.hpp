// Building the text of messages.
#pragma once

#include <cstddef>
#include <sstream>
#include <string>
#include <vector>

namespace weightcast {

/// Streams every argument into one string.
[[nodiscard]] std::string text(const auto&... parts) {
  std::ostringstream out;
  (out << ... << parts);
  return std::move(out).str();
}

/// "a, b, c and 40 more": enough to find the cause without flooding a log.
[[nodiscard]] std::string abridged(const std::vector<std::string>& items, std::size_t most = 8);

}  // namespace weightcast
