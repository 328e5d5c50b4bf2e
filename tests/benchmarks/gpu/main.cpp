// Times weightcast on a GPU beside a device-to-device copy, and fails unless every result is right.
#include <mpi.h>

#include <CLI/CLI.hpp>
#include <cstdlib>
#include <iostream>

#include "benchmarks/gpu/ranks.hpp"
#include "benchmarks/gpu/sections.hpp"
#include "support/loopback.hpp"
#include "weightcast/setup.hpp"

namespace weightcast::benchmark {
namespace {

struct Settings {
  bool on_host = false;
  bool tiny = false;
  std::string only;
};

/// Where this rank's tensors are.
struct Placement {
  at::Device shared = at::kCPU;  ///< the same on both ranks
  at::Device own = at::kCPU;     ///< for the rows over a link
  std::string link = "over MPI";
  std::string description = "the host, where the times say nothing of a GPU";
};

Placement place_on_gpus() {
  const Setup setup = describe_setup();
  if (setup.gpus.empty() || !setup.torch_has_cuda) {
    throw std::runtime_error(setup.gpus.empty() ? "CUDA finds no GPU"
                                                : "this LibTorch has no CUDA");
  }
  const bool has_one = setup.gpus.size() == 1;
  test::keep_nccl_on_loopback();
  if (has_one) {
    test::let_nccl_share_a_gpu(own_rank());
  }
  return {.shared = {at::kCUDA, 0},
          .own = {at::kCUDA, static_cast<c10::DeviceIndex>(has_one ? 0 : own_rank())},
          .link = has_one
                      ? "over NCCL's sockets on loopback.\nThey take turns on one GPU, so these "
                        "rows say nothing of NVLink or a NIC"
                      : "over NCCL from GPU 0 to GPU 1",
          .description = text(setup.gpus[0].model, ", with a driver for CUDA ", setup.driver,
                              ", NCCL ", setup.nccl, " and torch ", setup.torch)};
}

/// Returns why the run failed, if it did.
std::optional<std::string> run(const Settings& settings) {
  int ranks = 0;
  MPI_Comm_size(MPI_COMM_WORLD, &ranks);
  if (ranks != kRanks) {
    return text("it needs ", kRanks, " ranks and has ", ranks, "; start it with mpirun -np ",
                kRanks);
  }
  Placement placement;
  if (auto failure =
          attempt([&] { placement = settings.on_host ? Placement() : place_on_gpus(); })) {
    return failure;
  }
  if (own_rank() == 0) {
    std::cout << "On " << placement.description << ".\nEach time is a median, and `x copy` divides "
              << "it by that of a device-to-device copy of the same bytes.\n";
  }

  const Sizes sizes = settings.tiny ? Sizes::tiny() : Sizes();
  Table table(std::cout, settings.only);
  time_buckets({placement.shared, sizes}, table);
  time_quantising({placement.shared, sizes}, table);
  time_layouts({placement.shared, sizes}, table);
  time_colocated({placement.shared, sizes}, table);
  time_link({placement.own, sizes}, table, placement.link);

  if (table.rows() == 0) {
    return text("no row's name contains ", std::quoted(settings.only));
  }
  if (table.failures() > 0) {
    return text(table.failures(), " of ", table.rows(), " rows failed");
  }
  return std::nullopt;
}

}  // namespace
}  // namespace weightcast::benchmark

int main(int argc, char** argv) try {
  namespace benchmark = weightcast::benchmark;
  benchmark::Settings settings;
  CLI::App app("Times weightcast on a GPU, in about 20 GiB of its memory. Start it on two ranks.");
  app.add_option("--only", settings.only, "Runs the rows whose names contain this");
  app.add_flag("--tiny", settings.tiny, "Only shows that each row works");
  app.add_flag("--host", settings.on_host, "Uses host memory, and no GPU");
  CLI11_PARSE(app, argc, argv);

  int threading = 0;
  MPI_Init_thread(&argc, &argv, MPI_THREAD_MULTIPLE, &threading);
  const std::optional<std::string> failure = benchmark::run(settings);
  if (failure && benchmark::own_rank() == 0) {
    std::cerr << "benchmark_gpu: " << *failure << '\n';
  }
  MPI_Finalize();
  return failure ? EXIT_FAILURE : EXIT_SUCCESS;
} catch (const std::exception& error) {
  std::cerr << "benchmark_gpu: " << error.what() << '\n';
  return EXIT_FAILURE;
}
