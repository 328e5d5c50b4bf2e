#include "weightcast/forecast.hpp"

#include <map>
#include <numeric>

#include "base/limits.hpp"
#include "base/options.hpp"
#include "base/text.hpp"
#include "plan/links.hpp"
#include "plan/timing.hpp"
#include "plan/traffic.hpp"
#include "receiver/target.hpp"
#include "weightcast/error.hpp"

namespace weightcast {
namespace {

/// Within a trainer stage, ranks that are this far apart hold the same shards.
int replica_stride(const TrainerSizes& sizes) { return std::lcm(sizes.tp, sizes.etp * sizes.ep); }

/// Refuses a job that is too large to plan, by looking only at the first rank of each stage.
void check_size(const Model& model, const TrainerSizes& trainer, const RolloutSizes& rollout) {
  if (trainer.ranks() + rollout.ranks() > kMaxForecastRanks) {
    throw UsageError(text(trainer.ranks(), " trainer and ", rollout.ranks(),
                          " rollout ranks are over the limit of ", kMaxForecastRanks,
                          " ranks for a forecast; use fewer replicas or a smaller dp"));
  }
  std::int64_t shards = 0;
  const auto count = [&](const std::vector<LocalTensor>& tensors, int ranks) {
    for (const LocalTensor& tensor : tensors) {
      shards += std::ssize(tensor.parts) * ranks;
    }
    if (shards > kMaxForecastShards) {
      throw UsageError(text("the ranks hold more than the limit of ", kMaxForecastShards,
                            " shards for a forecast, not counting replicas; use a smaller tp, or "
                            "give the rollout an ep equal to its tp * dp"));
    }
  };
  for (int stage = 0; stage < rollout.pp; ++stage) {
    count(model.rollout_tensors(rollout, stage * rollout.tp), rollout.tp * rollout.dp);
  }
  for (int stage = 0; stage < trainer.pp; ++stage) {
    count(model.trainer_tensors(trainer, stage * trainer.tp * trainer.dp), replica_stride(trainer));
  }
}

void add_trainer(const Model& model, const TrainerSizes& sizes, plan::Roster& roster) {
  std::map<Bytes, std::vector<int>> replicas;
  std::map<int, const Bytes*> in_order;
  std::vector<std::vector<int>*> group_of(sizes.ranks());
  const int stride = replica_stride(sizes);
  for (int rank = 0; rank < sizes.ranks(); ++rank) {
    if (rank % (sizes.tp * sizes.dp) >= stride) {
      group_of[rank] = group_of[rank - stride];
      group_of[rank]->push_back(rank);
      continue;
    }
    plan::Manifest manifest;
    for (const LocalTensor& tensor : model.trainer_tensors(sizes, rank)) {
      for (const Part& part : tensor.parts) {
        manifest.entries.push_back({part.tensor, part.box});
      }
    }
    const auto [found, added] = replicas.try_emplace(encode(manifest));
    group_of[rank] = &found->second;
    group_of[rank]->push_back(rank);
    if (added) {
      in_order[rank] = &found->first;
    }
  }
  for (const auto& [first, manifest] : in_order) {
    roster.add(plan::Side::trainer, decode<plan::Manifest>(*manifest), replicas[*manifest]);
  }
}

/// Gives the size of the runtime tensors on each rank of an engine.
std::vector<std::int64_t> add_engines(const Model& model, const RolloutSizes& sizes,
                                      const LayoutRule& layouts, int first_rank,
                                      plan::Roster& roster) {
  const NameSet nothing_frozen({});
  std::vector<std::int64_t> held(sizes.ranks_per_engine());
  for (int rank = 0; rank < sizes.ranks_per_engine(); ++rank) {
    plan::Manifest manifest;
    for (const Parameter& parameter :
         allocate_parameters(model.rollout_tensors(sizes, rank), layouts, at::kMeta)) {
      receiver::describe(parameter, nothing_frozen, manifest);
      for (const at::Tensor& tensor : parameter.runtime) {
        held[rank] += tensor.numel() * tensor.element_size();
      }
    }
    std::vector<int> replicas;
    replicas.reserve(sizes.replicas);
    for (int engine = 0; engine < sizes.replicas; ++engine) {
      replicas.push_back(first_rank + (engine * sizes.ranks_per_engine()) + rank);
    }
    roster.add(plan::Side::rollout, manifest, std::move(replicas));
  }
  return held;
}

}  // namespace

Forecast forecast(const Model& model, const TrainerSizes& trainer, const RolloutSizes& rollout,
                  const LayoutRule& layouts, int ranks_per_node, const Options& options,
                  const Network& network) {
  check_options(options);
  model.check(trainer);
  model.check(rollout);
  if (ranks_per_node < 1) {
    throw UsageError(text("a node cannot have ", ranks_per_node, " ranks"));
  }
  plan::check_network(network, ranks_per_node);
  check_size(model, trainer, rollout);
  std::vector<int> nodes(trainer.ranks() + rollout.ranks());
  std::vector<int> engines(nodes.size());
  for (int rank = 0; rank < std::ssize(nodes); ++rank) {
    nodes[rank] = rank / ranks_per_node;
    engines[rank] = (rank - trainer.ranks()) / rollout.ranks_per_engine();
  }

  // Manifests are added in the order of a real job, so that the plan is the same.
  plan::Roster roster(std::move(nodes), std::move(engines));
  const std::vector<std::int64_t> held =
      add_engines(model, rollout, layouts, trainer.ranks(), roster);
  add_trainer(model, trainer, roster);
  const plan::Plan plan =
      make_plan(roster, options, std::nullopt,
                {.shard_pieces = kMaxForecastShardPieces, .bucket_ranks = kMaxForecastBucketRanks});
  Forecast result = count_traffic(roster, plan, options.ring_slots);
  plan::Timing timing = predict_timing(roster, plan, options.transport, network, ranks_per_node);
  result.predicted_seconds = timing.seconds;
  for (std::size_t node = 0; node < result.nodes.size(); ++node) {
    result.nodes[node].nics = std::move(timing.nics[node]);
  }
  if (options.transport == Transport::nccl) {
    for (int rank = 0; const plan::Links& links : find_links(roster, plan)) {
      result.ranks[rank].nccl_bytes = count_nccl_bytes(roster, links, rank);
      ++rank;
    }
  }
  for (int rank = 0; options.mode == Mode::staged && rank < rollout.ranks(); ++rank) {
    result.ranks[trainer.ranks() + rank].staged_bytes = held[rank % held.size()];
  }
  return result;
}

}  // namespace weightcast
