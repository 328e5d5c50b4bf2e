// Runs the rows, and prints each as it finishes. Both ranks make the same calls.
#pragma once

#include <ostream>
#include <string>

#include "benchmarks/gpu/timing.hpp"

namespace weightcast::benchmark {

class Table {
 public:
  /// Times something, and throws unless its result was right.
  using Row = std::function<Measurement()>;

  /// The table runs only the rows whose names contain `only`.
  explicit Table(std::ostream& out, std::string only = {}) : out_(out), only_(std::move(only)) {}

  /// The heading is printed with the first of its rows that runs.
  void begin_section(std::string heading) { heading_ = std::move(heading); }

  /// Rank 0 runs the row while the other waits.
  void run_alone(const std::string& name, const Row& row);
  /// Both ranks run the row.
  void run_together(const std::string& name, const Row& row);

  [[nodiscard]] int rows() const { return rows_; }
  [[nodiscard]] int failures() const { return failures_; }

 private:
  void print(const std::string& name, const Measurement& measurement);

  std::ostream& out_;
  std::string only_;
  std::string heading_;
  int rows_ = 0;
  int failures_ = 0;
};

}  // namespace weightcast::benchmark
