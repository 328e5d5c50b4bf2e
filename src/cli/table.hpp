// Lays out the tables that the command and the benchmarks print.
#pragma once

#include <algorithm>
#include <iomanip>
#include <span>
#include <string>
#include <vector>

#include "base/printable.hpp"
#include "base/text.hpp"

namespace weightcast::cli {

using Row = std::vector<std::string>;
using Table = std::vector<Row>;

/// Formats one row of a table whose rows are printed as they come. The first cell is aligned to the
/// left of its column and the others to the right. The last width also serves any further columns.
[[nodiscard]] inline std::string format_row(const Row& cells, std::span<const int> widths) {
  std::string row = text(std::left, std::setw(widths[0]), cells[0]);
  for (std::size_t i = 1; i < cells.size(); ++i) {
    row += text("  ", std::setw(widths[std::min(i, widths.size() - 1)]), cells[i]);
  }
  return printable(row);
}

/// Makes each column as wide as it needs to be, and ends each row with a newline.
[[nodiscard]] inline std::string format_table(const Table& table) {
  std::vector<int> widths(table.front().size());
  for (const Row& cells : table) {
    for (std::size_t i = 0; i < cells.size(); ++i) {
      widths[i] = std::max(widths[i], static_cast<int>(cells[i].size()));
    }
  }
  std::string lines;
  for (const Row& cells : table) {
    lines += format_row(cells, widths) + '\n';
  }
  return lines;
}

}  // namespace weightcast::cli
