// Each layout's post-processing, with the host's launches and waits that it needs.
#include "benchmarks/gpu/sections.hpp"

namespace weightcast::benchmark {
namespace {

Measurement time_layout(const Bench& bench, const test::LayoutCase& layout) {
  const LocalTensor weight = layout.weight(bench.sizes.experts);
  const at::Tensor values = bench.random(0, bench.sizes.experts);
  const Parameter parameter = layout.allocate({weight}, bench.device, 0xAA);
  const Work work = post_processing(parameter, values);
  const Work copy = bench.copies(1, weight.spec.bytes());
  const Measurement measurement = measure(
      weight.spec.bytes(), bench.sizes.samples, [&] { return time_call(bench, work); },
      [&] { return time_kernels(bench, copy); });

  const Parameter on_host = layout.allocate({weight}, at::kCPU, 0x55);
  post_processing(on_host, values)();
  check_same(layout.names, parameter, on_host);
  return measurement;
}

}  // namespace

void time_layouts(const Bench& bench, Table& table) {
  const Shape& shape = bench.sizes.experts;
  table.begin_section(
      text("Layouts of bfloat16", shape, ", ", describe_bytes(2 * shape.elements()), '.'));
  for (const test::LayoutCase& layout : test::kLayoutCases) {
    table.run_alone(text("layout ", layout.names), [&] { return time_layout(bench, layout); });
  }
}

}  // namespace weightcast::benchmark
