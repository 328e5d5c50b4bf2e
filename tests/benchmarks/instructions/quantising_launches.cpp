// The quantising kernel's launches whose instructions count.py counts: those of one bucket.
#include <iostream>

#include "benchmarks/instructions/record.hpp"
#include "kernels/quantise.hpp"
#include "layout/scales.hpp"

namespace weightcast::benchmark {
namespace {

using kernels::QuantiseWindow;
using Task = QuantiseWindow::Task;

constexpr unsigned kRows = 128;
constexpr unsigned kColumns = 1024;
constexpr std::int64_t kElements = std::int64_t{kRows} * kColumns;

/// A recipe for bfloat16 weights, and how a trainer holds them.
struct QuantisedForm {
  const char* name;
  Quantisation quantisation;
  DType held = DType::bfloat16;
  bool transposed = false;
  bool is_cut =
      false;  ///< one bucket has the scales and the first few codes, and the next the rest
};

/// Their magnitudes are those of weights, since dividing a tiny number takes a longer path.
void fill_with_weights(std::byte* floats, DType held) {
  kernels::with_format(held, [&](auto format) {
    for (std::int64_t i = 0; i < kElements; ++i) {
      const auto value = static_cast<float>(static_cast<std::int32_t>(mix(i + 1))) * 0x1p-35F;
      kernels::store(floats + (i * size_of(held)), kernels::nearest<decltype(format)>(value));
    }
  });
}

kernels::QuantisedOutput packed_output(std::byte* start, const Shape& shape, DType dtype) {
  const std::int64_t size = size_of(dtype);
  return {.origin = start,
          .strides = {0, shape[1] * size, size},
          .to = {static_cast<unsigned>(shape[0]), static_cast<unsigned>(shape[1])},
          .end = shape.elements() * size,
          .key = mix(size) | 1U,
          .dtype = dtype};
}

void record_form(const QuantisedForm& form) {
  const plan::Block block = form.quantisation.block;
  const Shape blocks = plan::in_blocks({kRows, kColumns}, block);
  const std::int64_t size = size_of(form.held);
  const RandomBytes floats(kElements * size, 1);
  const RandomBytes codes(kElements, 2);
  const RandomBytes scales(blocks.elements() * sizeof(float), 3);
  fill_with_weights(floats.data(), form.held);
  std::vector<float> largest(blocks.elements());
  std::array<std::uint64_t, 2> sum_and_flag{};

  const auto launch = [&](std::initializer_list<QuantiseWindow> windows) {
    kernels::QuantiseLaunch kernel;
    for (const QuantiseWindow& window : windows) {
      kernel.add(window);
    }
    record({form.name,
            kElements,
            kElements * size,
            {floats.region(), codes.region(), scales.region(), std::as_bytes(std::span(largest)),
             std::as_bytes(std::span(sum_and_flag))}},
           kernel);
  };
  const auto side = [](std::int64_t it) {
    return kernels::Divisor::of(std::min<std::int64_t>(it, QuantiseWindow::kAll));
  };
  QuantiseWindow both{.task = Task::find_largest,
                      .held = form.held,
                      .rule = layouts::rule_of({form.quantisation}).value(),
                      .floats = floats.data(),
                      .strides = {0, form.transposed ? size : kColumns * size,
                                  form.transposed ? kRows * size : size},
                      .matrices = 1,
                      .extent = {kRows, kColumns},
                      .block_rows = side(block.rows),
                      .block_columns = side(block.columns),
                      .largest = reinterpret_cast<std::byte*>(largest.data()),
                      .largest_strides = {0, blocks[1] * 4, 4},
                      .flag = &sum_and_flag[1]};
  if (block != plan::kFp8Block) {
    launch({both});
  }
  both.task = block == plan::kFp8Block ? Task::by_tile : Task::by_largest;
  both.sum = sum_and_flag.data();
  QuantiseWindow only_codes = both;
  QuantiseWindow only_scales = both;
  both.codes = only_codes.codes = packed_output(codes.data(), {kRows, kColumns}, both.rule.codes);
  both.scales = only_scales.scales = packed_output(scales.data(), blocks, both.rule.scales);
  if (block.columns == plan::Block::kAll) {
    only_scales.floats = nullptr;
    only_scales.extent = {static_cast<unsigned>(blocks[0]), 1};
    launch({only_codes, only_scales});
  } else if (form.is_cut) {
    both.codes.end = only_codes.codes.begin = kElements / 16;
    launch({both});
    launch({only_codes});
  } else {
    launch({both});
  }
}

}  // namespace
}  // namespace weightcast::benchmark

int main() try {
  using weightcast::DType;
  using weightcast::Quantisation;
  using weightcast::benchmark::QuantisedForm;
  namespace plan = weightcast::plan;
  const auto fp8 = [](plan::Block block) {
    return Quantisation{Quantisation::Format::fp8, block, Quantisation::Convention::slime};
  };
  const Quantisation blocks = fp8(plan::kFp8Block);
  for (const QuantisedForm& form : std::initializer_list<QuantisedForm>{
           {.name = "fp8-block", .quantisation = blocks},
           {.name = "fp8-block, cut", .quantisation = blocks, .is_cut = true},
           {.name = "fp8-block, float32", .quantisation = blocks, .held = DType::float32},
           {.name = "fp8-block, transposed", .quantisation = blocks, .transposed = true},
           {"fp8-block, compressed-tensors", {Quantisation::Format::fp8, plan::kFp8Block}},
           {"fp8-channel", fp8(plan::kChannel)},
           {"fp8-tensor", fp8(plan::kWholeMatrix)},
           {"int8", {Quantisation::Format::int8, plan::kChannel}},
           {"mxfp8", {Quantisation::Format::mxfp8, plan::kMxGroup}}}) {
    weightcast::benchmark::record_form(form);
  }
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
