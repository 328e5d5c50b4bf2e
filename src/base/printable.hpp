#pragma once

#include <iomanip>
#include <string>
#include <string_view>

#include "base/text.hpp"

namespace weightcast {

/// Makes a message safe for a log or a terminal. Messages can hold names from users' files, so
/// control characters are escaped, and later lines are indented so that none looks like a new
/// message.
[[nodiscard]] inline std::string printable(std::string_view message) {
  std::string shown;
  for (const char letter : message) {
    const unsigned code = static_cast<unsigned char>(letter);
    if (letter == '\n') {
      shown += "\n  ";
    } else if (code < 0x20 || code == 0x7F) {
      shown += text("\\x", std::hex, std::setw(2), std::setfill('0'), code);
    } else {
      shown += letter;
    }
  }
  return shown;
}

}  // namespace weightcast
