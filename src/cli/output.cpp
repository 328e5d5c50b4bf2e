#include "cli/output.hpp"

#include <fcntl.h>
#include <unistd.h>

#include <iostream>
#include <nlohmann/json.hpp>
#include <tuple>

#include "base/printable.hpp"
#include "base/text.hpp"
#include "weightcast/error.hpp"

namespace weightcast::cli {
namespace {

/// mpirun gives each rank a pseudo-terminal even when its own output is a file, so `isatty` says
/// too little. The bar goes to the controlling terminal, while this job is in its foreground.
int open_terminal() {
  if (isatty(STDOUT_FILENO) == 0) {
    return -1;
  }
  const int terminal = open("/dev/tty", O_WRONLY | O_CLOEXEC);
  if (terminal < 0) {
    return -1;
  }
  const pid_t foreground = tcgetpgrp(terminal);
  if (foreground == getpgrp() || foreground == getpgid(getppid())) {
    return terminal;
  }
  close(terminal);
  return -1;
}

}  // namespace

void print_error(std::string_view what) {
  std::cerr << text("weightcast: error: ", printable(what), '\n');
}

void print_note(std::string_view what) {
  std::cerr << text("weightcast: note: ", printable(what), '\n');
}

void print_line(std::string_view line) {
  if (!(std::cout << line << '\n' << std::flush)) {
    throw Error("cannot write to standard output");
  }
}

std::string to_line(const nlohmann::ordered_json& object) {
  // A path need not be UTF-8.
  return object.dump(-1, ' ', false, nlohmann::ordered_json::error_handler_t::replace);
}

void print_json(const nlohmann::ordered_json& object) { print_line(to_line(object)); }

ProgressBar::ProgressBar() : terminal_(open_terminal()) {}

ProgressBar::~ProgressBar() {
  if (visible()) {
    replace_line("");
    close(terminal_);
  }
}

void ProgressBar::draw(double fraction, std::string_view label) const {
  constexpr std::size_t kWidth = 30;
  const auto filled = static_cast<std::size_t>(fraction * kWidth);
  replace_line(text('[', std::string(filled, '#'), std::string(kWidth - filled, '.'), "] ", label));
}

void ProgressBar::replace_line(std::string_view line) const {
  if (visible()) {
    // The cursor goes back to the start, so that a message from any rank overwrites the bar.
    const std::string bytes = text(line, "\x1b[K\r");
    std::ignore = write(terminal_, bytes.data(), bytes.size());
  }
}

}  // namespace weightcast::cli
