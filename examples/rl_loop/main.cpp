// Reinforcement learning in four processes. Ranks 0 and 1 train a tiny model to count. Ranks 2 and
// 3 are one engine, which samples what they learn from. docs/contributing.md describes it.
//
//   launch/env mpirun -np 4 rl_loop --layout int4,transposed
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Parallel.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/empty.h>

#include <cstdio>
#include <iostream>
#include <stdexcept>

#include "engine.hpp"
#include "flags.hpp"
#include "learner.hpp"
#include "weightcast/broadcaster.hpp"
#include "weightcast/layouts.hpp"
#include "weightcast/mpi.hpp"

namespace rl {
namespace {

namespace wc = weightcast;

constexpr int kTrainerRanks = 2;
constexpr int kEngineRanks = 2;
constexpr std::int64_t kBatch = 60;
constexpr std::int64_t kLength = 6;  // a prompt of one digit, and five that are sampled
constexpr std::uint64_t kSeed = 1;

void print_step(const at::Tensor& sequences, const wc::Report& report) {
  std::string sample;
  for (const at::Tensor& digit : sequences[report.version % kBatch].unbind()) {
    sample += std::to_string(digit.item<int>());
  }
  std::printf("step %3d   sample %s   reward %.2f   update %5.1f ms\n",
              static_cast<int>(report.version), sample.c_str(),
              rewards(sequences).mean().item<double>(), report.seconds * 1e3);
}

void train(const wc::World& world, const Group& trainers, const Flags& flags) {
  const Group everyone(MPI_COMM_WORLD);
  const at::Tensor prompts = at::arange(kBatch).view({kBatch, 1}) % kVocabulary;
  const at::Tensor sequences = at::empty({kBatch, kLength}, at::kLong);
  Learner learner(random_checkpoint(kSeed), trainers);

  wc::Broadcaster trainer(world, wc::Trainer{.shards = learner.shards()});
  trainer.update(0);
  for (int step = 1; step <= flags.steps; ++step) {
    everyone.broadcast(prompts, 0);
    everyone.broadcast(sequences, kTrainerRanks);
    learner.step(sequences);
    const wc::Report report = trainer.update(step);
    if (world.rank() == 0) {
      print_step(sequences, report);
    }
  }
  trainer.check();
  if (world.rank() == 0) {
    std::puts("check passed: the engine holds what the trainer sent");
  }
}

void roll_out(const wc::World& world, const Group& engine, const Flags& flags) {
  const Group everyone(MPI_COMM_WORLD);
  const at::Tensor prompts = at::empty({kBatch, 1}, at::kLong);
  const at::Generator random = at::detail::createCPUGenerator(kSeed);
  const std::vector<wc::Parameter> parameters =
      wc::allocate_parameters(model().rollout_tensors({.tp = engine.size()}, engine.rank()),
                              wc::layout_rule(flags.layout), at::kCPU);
  const Weights weights = runtime_weights(parameters, flags.layout, engine);

  wc::Broadcaster rollout(world, wc::Rollout{.parameters = parameters, .engine = 0});
  std::jthread service = rollout.serve();
  for (int step = 1; step <= flags.steps; ++step) {
    everyone.broadcast(prompts, 0);  // wait for work outside the gate
    everyone.broadcast(generate(weights, rollout.gate(), prompts, kLength, random), kTrainerRanks);
  }
  service.join();
}

int run(int argc, char** argv) {
  const wc::World world = wc::mpi_world(MPI_COMM_WORLD);
  Flags flags;
  try {
    flags = parse_flags(argc, argv);
    if (!flags.help && world.size() != kTrainerRanks + kEngineRanks) {
      throw wc::UsageError("start 4 ranks, with `mpirun -np 4`");
    }
  } catch (const wc::UsageError& error) {  // the same on every rank
    std::cerr << (world.rank() == 0 ? std::string(error.what()) + '\n' + kUsage : "");
    return 2;
  }
  if (flags.help) {
    std::cout << (world.rank() == 0 ? kUsage : "");
    return 0;
  }

  const bool trains = world.rank() < kTrainerRanks;
  MPI_Comm side = MPI_COMM_NULL;
  MPI_Comm_split(MPI_COMM_WORLD, trains ? 0 : 1, world.rank(), &side);
  (trains ? train : roll_out)(world, Group(side), flags);
  MPI_Comm_free(&side);
  return 0;
}

}  // namespace
}  // namespace rl

int main(int argc, char** argv) {
  int threading = 0;  // the engine calls MPI while `serve()` runs
  MPI_Init_thread(&argc, &argv, MPI_THREAD_MULTIPLE, &threading);
  try {
    if (threading != MPI_THREAD_MULTIPLE) {
      throw std::runtime_error("this needs an MPI with MPI_THREAD_MULTIPLE");
    }
    at::set_num_threads(1);
    const int status = rl::run(argc, argv);
    MPI_Finalize();
    return status;
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return MPI_Abort(MPI_COMM_WORLD, 1);
  }
}
