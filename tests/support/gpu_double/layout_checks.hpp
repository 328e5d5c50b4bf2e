// What the double requires of the memory that the layout kernels are given.
#pragma once

#include <algorithm>
#include <span>

#include "kernels/layout_kernels.hpp"
#include "support/gpu_double/state.hpp"

namespace weightcast::test::gpu_double {

inline bool inputs_are_sound(const kernels::QuantiseWindow& window) {
  using Task = kernels::QuantiseWindow::Task;
  const auto spans = [&](const std::byte* start, const kernels::StackStrides& strides,
                         kernels::Cell last, std::int64_t size) {
    return on_gpu(start, strides.offset_of(window.matrices - 1, last) + size);
  };
  const kernels::Cell last{window.extent.row - 1, window.extent.column - 1};
  const kernels::Cell last_block{last.row / window.block_rows.value,
                                 last.column / window.block_columns.value};
  const bool reads = window.task != Task::by_largest || window.codes.is_wanted();
  return require(!reads || spans(window.floats, window.strides, last, size_of(window.held)),
                 "a kernel's floats are on the host, or have been freed") &&
         require(window.task == Task::by_tile ||
                     spans(window.largest, window.largest_strides, last_block, sizeof(float)),
                 "a kernel's largest magnitudes are not in GPU memory");
}

/// An output may be a bucket, which may be pinned. Atomic operations need the GPU's own memory.
inline bool outputs_are_sound(const kernels::QuantiseWindow& window) {
  const auto in_reach = [](const kernels::QuantisedOutput& output) {
    const bool is_bounded = output.end != std::numeric_limits<std::int64_t>::max();
    return !output.is_wanted() ||
           find_region(output.origin + output.begin, is_bounded ? output.end - output.begin : 1) !=
               nullptr;
  };
  return require(in_reach(window.codes) && in_reach(window.scales),
                 "a kernel's codes or scales are out of the GPU's reach") &&
         require(on_gpu(window.flag, sizeof *window.flag) &&
                     (window.sum == nullptr || on_gpu(window.sum, sizeof *window.sum)),
                 "a kernel's flag or sum is not in GPU memory");
}

inline bool is_sound(const kernels::QuantiseLaunch& launch) {
  return std::ranges::all_of(std::span(launch.windows).first(launch.size), [](const auto& window) {
    return inputs_are_sound(window) && outputs_are_sound(window);
  });
}

}  // namespace weightcast::test::gpu_double
