// Ranks 0 and 1 train, and each holds half of every tensor. Every other rank is an engine that
// holds them whole, and generates while new versions arrive.
//
//   launch/env mpirun -np 4 train_and_serve
#include <ATen/core/Tensor.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/empty.h>
#include <mpi.h>

#include <array>
#include <chrono>
#include <cstdint>
#include <iostream>
#include <stdexcept>
#include <string>
#include <thread>
#include <vector>

#include "weightcast/broadcaster.hpp"
#include "weightcast/mpi.hpp"

namespace {

namespace wc = weightcast;
using namespace std::chrono_literals;

constexpr int kTrainers = 2;
constexpr std::int64_t kRows = 256;
constexpr std::int64_t kColumns = 64;
constexpr std::array kNames = {"embed.weight", "mlp.weight", "head.weight"};
constexpr wc::Version kLastVersion = 5;

// Stands in for training: values that differ by version, tensor and element.
at::Tensor weights(wc::Version version, std::size_t tensor) {
  const auto shift = version * 10 + static_cast<std::int64_t>(tensor);
  return at::arange(kRows * kColumns, at::kFloat).view({kRows, kColumns}).add(shift);
}

void train(const wc::World& world) {
  const std::int64_t rows = kRows / kTrainers;
  const std::int64_t first_row = world.rank() * rows;
  std::vector<wc::Shard> shards;
  shards.reserve(kNames.size());
  for (const char* name : kNames) {
    shards.push_back({.name = name,
                      .shape = {kRows, kColumns},
                      .offset = {first_row, 0},
                      .view = at::empty({rows, kColumns})});
  }

  wc::Broadcaster trainer(world, wc::Trainer{.shards = shards});
  for (wc::Version version = 1; version <= kLastVersion; ++version) {
    std::this_thread::sleep_for(50ms);
    for (std::size_t i = 0; i < shards.size(); ++i) {
      shards[i].view.copy_(weights(version, i).narrow(0, first_row, rows));
    }
    const wc::Report report = trainer.update(version);
    if (world.rank() == 0) {
      std::cout << "version " << version << " took " << report.seconds * 1e3 << " ms\n";
    }
  }
}

void generate(const wc::World& world) {
  std::vector<at::Tensor> tensors;
  std::vector<wc::Parameter> parameters;
  for (const char* name : kNames) {
    tensors.push_back(at::empty({kRows, kColumns}));
    parameters.push_back(
        wc::Parameter::from_shards(name, {wc::Shard::whole(name, tensors.back())}));
  }

  wc::Broadcaster rollout(world, wc::Rollout{.parameters = parameters});
  std::jthread service = rollout.serve();
  int steps = 0;
  for (wc::Version version = 0; version != kLastVersion; ++steps) {
    std::this_thread::sleep_for(1ms);          // wait for work outside the gate
    const auto step = rollout.gate().enter();  // no weight changes while this lives
    version = step.version();
    for (std::size_t i = 0; i < tensors.size(); ++i) {
      if (!tensors[i].equal(weights(version, i))) {
        throw std::runtime_error(std::string(kNames[i]) + " is not of the gate's version");
      }
    }
  }
  service.join();
  std::cout << "rank " << world.rank() << " read the right weights in " << steps << " steps\n";
}

}  // namespace

int main(int argc, char** argv) {
  int threading = 0;
  MPI_Init_thread(&argc, &argv, MPI_THREAD_SERIALIZED, &threading);
  try {
    const wc::World world = wc::mpi_world(MPI_COMM_WORLD);
    if (world.size() <= kTrainers) {
      throw std::runtime_error("start at least 3 ranks, as with `mpirun -np 4`");
    }
    if (world.rank() < kTrainers) {
      train(world);
    } else {
      generate(world);
    }
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    MPI_Abort(MPI_COMM_WORLD, 1);
  }
  MPI_Finalize();
}
