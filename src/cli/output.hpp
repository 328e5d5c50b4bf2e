// Results go to standard output, everything else to standard error or the terminal.
#pragma once

#include <nlohmann/json_fwd.hpp>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace weightcast::cli {

void print_error(std::string_view what);
void print_note(std::string_view what);

/// Flushes, so that a pipe sees each line as it happens. Throws Error if it cannot be written.
void print_line(std::string_view line);
void print_json(const nlohmann::ordered_json& object);
[[nodiscard]] std::string to_line(const nlohmann::ordered_json& object);

using Row = std::vector<std::string>;
using Table = std::vector<Row>;
/// Aligns the first cell to the left of its column, and the others to the right.
[[nodiscard]] std::string format_row(const Row& cells, std::span<const int> widths);
/// Makes each column as wide as it needs to be, and ends with an empty line.
void print_table(const Table& table);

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
