// Measures how joining and control scale, for `launch/benchmark --row scale`. It prints a JSON
// object for each row that is named.
#include <iostream>
#include <map>
#include <span>

#include "benchmarks/scale/rows.hpp"

namespace weightcast::benchmark {
namespace {

constexpr std::string_view kUsage = "Usage: benchmark_scale full|tiny MODEL_FOLDER ROW...\n";

std::map<std::string, std::function<Record()>> list_rows(bool is_tiny, const std::string& folder) {
  const auto control = [=](int replicas, int updates) {
    return is_tiny ? measure_control(Model::open(folder), {.pp = 2, .dp = 2},
                                     {.tp = 2, .replicas = replicas / 8}, updates)
                   : measure_control(Model::open(folder), {.pp = 16, .dp = 16, .ep = 16},
                                     {.tp = 32, .replicas = replicas}, updates);
  };
  const int updates = is_tiny ? 3 : 201;
  // Under MPI, an engine polls ever more rarely for the first five seconds after an update.
  const IdlePeriod idle{Seconds(is_tiny ? 0 : 6), Seconds(is_tiny ? 0.3 : 5)};
  return {
      {"join", [=] { return is_tiny ? measure_join(2, 2, 30) : measure_join(16, 16, 3000); }},
      {"manifests", [=] { return control(/*replicas=*/32, /*updates=*/1); }},
      {"control", [=] { return control(/*replicas=*/24, /*updates=*/is_tiny ? 2 : 9); }},
      {"latency-tcp", [=] { return measure_latency(updates, /*share_rings=*/false); }},
      {"latency-ring", [=] { return measure_latency(updates, /*share_rings=*/true); }},
      {"descriptors-few", [=] { return measure_descriptors(2, is_tiny ? 2 : 6); }},
      {"descriptors-many", [=] { return measure_descriptors(2, is_tiny ? 6 : 126); }},
      {"idle-store", [=] { return measure_idle_over_store(idle, /*is_elastic=*/false); }},
      {"idle-elastic", [=] { return measure_idle_over_store(idle, /*is_elastic=*/true); }},
      {"idle-mpi", [=] { return measure_idle_under_mpi(idle); }},
  };
}

}  // namespace
}  // namespace weightcast::benchmark

int main(int argc, char** argv) try {
  namespace benchmark = weightcast::benchmark;
  const std::vector<std::string> words(argv + 1, argv + argc);
  if (words.size() < 3 || (words[0] != "full" && words[0] != "tiny")) {
    std::cerr << benchmark::kUsage;
    return EXIT_FAILURE;
  }
  const auto rows = benchmark::list_rows(words[0] == "tiny", words[1]);
  for (const std::string& name : std::span(words).subspan(2)) {
    if (!rows.contains(name)) {
      throw std::runtime_error("there is no row named " + name);
    }
    if (const benchmark::Record record = rows.at(name)(); !record.is_null()) {
      std::cout << record << '\n' << std::flush;
    }
  }
  return EXIT_SUCCESS;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return EXIT_FAILURE;
}
