// What the benchmarks of the host and of the GPU share.
#pragma once

#include <ATen/core/Tensor.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <functional>
#include <iomanip>
#include <iostream>
#include <stdexcept>
#include <vector>

#include "base/text.hpp"
#include "cli/table.hpp"
#include "support/layout_cases.hpp"

namespace weightcast::benchmark {

using Work = std::function<void()>;

inline double seconds(const Work& work) {
  const auto start = std::chrono::steady_clock::now();
  work();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

inline double median(std::vector<double> values) {
  std::ranges::sort(values);
  return values.at(values.size() / 2);
}

/// Shows each number with two decimals.
void print_row(std::ostream& out, std::string_view name, const auto&... cells) {
  const cli::Row row = {std::string(name), text(std::fixed, std::setprecision(2), cells)...};
  out << cli::format_row(row, std::array{36, 11}) << '\n' << std::flush;
}

/// Throws unless two contiguous tensors on one device have the same bytes.
inline void check_same(std::string_view what, const at::Tensor& found, const at::Tensor& expected) {
  if (!found.view(at::kByte).equal(expected.view(at::kByte))) {
    throw std::runtime_error(text(what, " has the wrong bytes"));
  }
}

/// Likewise for the runtime tensors of a parameter on any device, and of one on the host.
inline void check_same(std::string_view names, const Parameter& found, const Parameter& expected) {
  for (std::size_t i = 0; i < expected.runtime.size(); ++i) {
    check_same(text("runtime tensor ", i, " of ", names), found.runtime.at(i).cpu(),
               expected.runtime[i]);
  }
}

/// Loads `weight`, in the parameter's shape, and returns the work of post-processing it.
inline Work post_processing(const Parameter& parameter, const at::Tensor& weight) {
  const Tensors canonical = parameter.layout->restore(parameter, Overwrite::whole);
  canonical.at(0).copy_(weight.view(canonical[0].sizes()));
  return [parameter, canonical] { parameter.layout->post_process(parameter, canonical); };
}

}  // namespace weightcast::benchmark
