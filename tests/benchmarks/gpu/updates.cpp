// Whole updates from a trainer on rank 0 to an engine on rank 1, with checksums on.
#include "benchmarks/gpu/broadcast_loop.hpp"
#include "benchmarks/gpu/ranks.hpp"
#include "benchmarks/gpu/sections.hpp"
#include "benchmarks/gpu/weights.hpp"
#include "weightcast/broadcaster.hpp"
#include "weightcast/mpi.hpp"

namespace weightcast::benchmark {
namespace {

Broadcaster join(const Weights& weights, const Options& options) {
  Trainer trainer;
  Rollout rollout;
  for (const at::Tensor& tensor : weights.tensors()) {
    const Shard shard = Shard::whole(text('w', trainer.shards.size()), tensor);
    trainer.shards.push_back(shard);
    rollout.parameters.push_back(Parameter::from_shards(shard.name, {shard}));
  }
  meet();
  const World world = mpi_world(MPI_COMM_WORLD);
  return own_rank() == 0 ? Broadcaster(world, trainer, options)
                         : Broadcaster(world, rollout, options);
}

Measurement time_updates(const Bench& bench, std::int64_t bytes, Options options) {
  options.timeout = options.join_timeout = kPatience;
  const Weights weights(bench, bytes, options.delta ? Change::one_percent : Change::all);
  Broadcaster broadcaster = join(weights, options);
  if (bench.gpu() && broadcaster.transport() != Transport::nccl) {
    throw std::runtime_error("the ranks chose to go through host memory");
  }
  return weights.time([&](Version version) {
    const std::optional<Report> report =
        own_rank() == 0 ? broadcaster.update(version) : broadcaster.receive();
    if (!report) {
      throw std::runtime_error("the trainer has left");
    }
    if (options.delta && version > 1 && report->delta_buckets != report->buckets) {
      throw std::runtime_error(
          text("only ", report->delta_buckets, " of ", report->buckets, " buckets went as deltas"));
    }
  });
}

void run_update(const Bench& bench, Table& table, std::string_view route, std::int64_t bytes,
                const Options& options) {
  table.run_together(
      text(route, ' ', describe_bytes(bytes), options.delta ? ", delta of 1%" : ", dense"),
      [&] { return time_updates(bench, bytes, options); });
}

}  // namespace

// On one GPU, the automatic choice is NCCL only if the engine can read the trainer's ring.
void time_colocated(const Bench& bench, Table& table) {
  table.begin_section(text("An update between two processes, through ",
                           bench.gpu() ? "CUDA IPC on one GPU." : "shared memory."));
  run_update(bench, table, "colocated", bench.sizes.colocated_model, {});
  run_update(bench, table, "colocated", bench.sizes.delta_model, {});
  run_update(bench, table, "colocated", bench.sizes.delta_model, {.delta = true});
}

void time_link(const Bench& bench, Table& table, std::string_view link) {
  table.begin_section(text("The same bytes between two processes, ", link, '.'));
  const std::int64_t bytes = bench.sizes.link_model;
  if (bench.gpu()) {
    table.run_together(text("link ", describe_bytes(bytes), ", ncclBroadcast loop"),
                       [&] { return time_broadcast_loop(bench, bytes); });
  }
  Options options{.transport = bench.gpu() ? Transport::nccl : Transport::mpi,
                  .share_rings = false};
  run_update(bench, table, "link", bytes, options);
  options.delta = true;
  run_update(bench, table, "link", bytes, options);
}

}  // namespace weightcast::benchmark
