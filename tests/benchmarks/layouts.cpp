// Times both forms of each layout beside memcpy, and fails unless they give the same bytes.
#include <ATen/Parallel.h>
#include <ATen/ops/empty.h>

#include <CLI/CLI.hpp>
#include <cstring>
#include <iostream>

#include "benchmarks/measuring.hpp"
#include "layout/host.hpp"

namespace weightcast::benchmark {
namespace {

struct Settings {
  std::int64_t experts = 32;
  std::int64_t rows = 2048;
  std::int64_t columns = 4096;
  int repeats = 7;
  int threads = 1;
};

class Benchmark {
 public:
  explicit Benchmark(const Settings& settings)
      : repeats_(settings.repeats),
        w13_{{"w13", DType::bfloat16, {settings.experts, settings.rows, settings.columns}},
             {},
             {},
             Role::experts_gate_up},
        input_(allocate("plain", w13_).runtime[0].normal_(0, 0.02)),
        copy_(allocate("plain", w13_).runtime[0].zero_()) {}

  void run() {
    std::cout << w13_.spec.dtype << w13_.spec.shape << ", " << input_.nbytes() / (1U << 20U)
              << " MiB, threads: " << at::get_num_threads()
              << ". Times are multiples of one thread's memcpy.\n";
    if (!kernels::host::find_kernels()) {
      std::cout << "This CPU has no host path, so both columns show the ATen form.\n";
    }
    print_row(std::cout, "layout", "host path", "ATen", "memcpy GB/s");
    for (const test::LayoutCase& layout : test::kLayoutCases) {
      time_layout(layout);
    }
    time_scratch();
  }

 private:
  static Parameter allocate(std::string_view names, const LocalTensor& local) {
    return allocate_parameters({local}, layout_rule(names), at::kCPU).front();
  }

  void copy_to(const at::Tensor& tensor) const {
    std::memcpy(tensor.data_ptr(), input_.const_data_ptr(), input_.nbytes());
  }

  /// The machine's speed drifts, so each time is divided by that of a memcpy just before it.
  void compare(std::string_view name, const Work& first, const Work& second) const {
    std::vector<double> rates;
    const auto ratio = [&](const Work& work) {
      work();  // faults the pages in
      std::vector<double> ratios;
      for (int repeat = 0; repeat < repeats_; ++repeat) {
        const double yardstick = seconds([&] { copy_to(copy_); });
        ratios.push_back(seconds(work) / yardstick);
        rates.push_back(static_cast<double>(input_.nbytes()) / yardstick / 1e9);
      }
      return median(ratios);
    };
    const std::array ratios{ratio(first), ratio(second)};
    print_row(std::cout, name, ratios[0], ratios[1], median(rates));
  }

  void time_layout(const test::LayoutCase& layout) const {
    const LocalTensor weight = layout.weight(w13_.spec.shape);
    const Parameter host = layout.allocate({weight}, at::kCPU, 0x55);
    const Parameter aten = layout.allocate({weight}, at::kCPU, 0xAA);
    compare(layout.names, post_processing(host, input_), [work = post_processing(aten, input_)] {
      const layouts::AtenOnly aten_only;
      work();
    });
    check_same(layout.names, aten, host);
  }

  /// What it costs to get scratch, fill it and free it.
  void time_scratch() const {
    const Parameter parameter = allocate("transposed", w13_);
    std::cout << '\n';
    print_row(std::cout, "", "restore()", "at::empty", "memcpy GB/s");
    compare(
        "filling fresh scratch",
        [&] { copy_to(parameter.layout->restore(parameter, Overwrite::whole)[0]); },
        [&] { copy_to(at::empty(input_.sizes(), input_.options())); });
  }

  int repeats_;
  LocalTensor w13_;
  at::Tensor input_;
  at::Tensor copy_;
};

}  // namespace
}  // namespace weightcast::benchmark

int main(int argc, char** argv) try {
  weightcast::benchmark::Settings settings;
  CLI::App app("Times each layout on a stack of bfloat16 experts, in eight times their memory.");
  app.option_defaults()->always_capture_default();
  app.add_option("--experts", settings.experts)->check(CLI::Range(1, 1024));
  app.add_option("--rows", settings.rows, "A multiple of 256")->check(CLI::Range(256, 65536));
  app.add_option("--columns", settings.columns, "A multiple of 64")->check(CLI::Range(64, 65536));
  app.add_option("--repeats", settings.repeats, "The median counts")->check(CLI::Range(1, 1000));
  app.add_option("--threads", settings.threads, "For the layouts")->check(CLI::Range(1, 1024));
  CLI11_PARSE(app, argc, argv);

  at::set_num_threads(settings.threads);
  weightcast::benchmark::Benchmark(settings).run();
} catch (const std::exception& error) {
  std::cerr << "benchmark_layouts: " << error.what() << '\n';
  return 1;
}
