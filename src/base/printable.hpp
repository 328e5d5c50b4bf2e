#pragma once

#include <iomanip>
#include <string>
#include <string_view>

#include "base/text.hpp"

namespace weightcast {

/// A message as a log or a terminal may get it. It can hold names from users' files, so control
/// characters are spelled out, and later lines are indented so that none passes for a new message.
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
