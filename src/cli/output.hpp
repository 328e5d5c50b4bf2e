// Results go to standard output, everything else to standard error or the terminal.
#pragma once

#include <nlohmann/json_fwd.hpp>
#include <string>
#include <string_view>

namespace weightcast::cli {

void print_error(std::string_view what);
void print_note(std::string_view what);

/// Flushes, so that a pipe sees each line as it happens. Throws Error if it cannot be written.
void print_line(std::string_view line);
void print_json(const nlohmann::ordered_json& object);
[[nodiscard]] std::string to_line(const nlohmann::ordered_json& object);

/// A bar on the user's terminal, erased when it is destroyed. It draws nothing without one.
class ProgressBar {
 public:
  ProgressBar();
  ProgressBar(const ProgressBar&) = delete;
  ProgressBar& operator=(const ProgressBar&) = delete;
  ~ProgressBar();

  [[nodiscard]] bool visible() const { return terminal_ >= 0; }
  void draw(double fraction, std::string_view label) const;

 private:
  void replace_line(std::string_view line) const;

  int terminal_;
};

}  // namespace weightcast::cli
