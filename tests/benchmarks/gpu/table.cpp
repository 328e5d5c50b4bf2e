#include "benchmarks/gpu/table.hpp"

#include <utility>

#include "benchmarks/gpu/ranks.hpp"

namespace weightcast::benchmark {

void Table::run_alone(const std::string& name, const Row& row) {
  run_together(name, [&] { return own_rank() == 0 ? row() : Measurement(); });
}

void Table::run_together(const std::string& name, const Row& row) {
  if (name.find(only_) == std::string::npos) {
    return;
  }
  const bool prints = own_rank() == 0;
  if (prints && !heading_.empty()) {
    out_ << '\n' << std::exchange(heading_, {}) << '\n';
    print_row(out_, "", "x copy", "GB/s", "copy GB/s", "us");
  }
  Measurement measurement;
  const std::optional<std::string> failure = attempt([&] { measurement = row(); });
  ++rows_;
  failures_ += failure ? 1 : 0;
  if (prints && failure) {
    print_row(out_, name, "FAILED: " + *failure);
  } else if (prints) {
    print(name, measurement);
  }
}

void Table::print(const std::string& name, const Measurement& measurement) {
  const auto& [bytes, time, copy_time] = measurement;
  const double gigabytes = static_cast<double>(bytes) / 1e9;
  print_row(out_, name, time / copy_time, gigabytes / time, gigabytes / copy_time, time * 1e6);
}

}  // namespace weightcast::benchmark
