#include "benchmarks/scale/planned_job.hpp"

#include <random>
#include <set>

#include "base/text.hpp"
#include "benchmarks/scale/processes.hpp"
#include "membership/manifests.hpp"
#include "plan/probes.hpp"
#include "receiver/target.hpp"
#include "weightcast/layouts.hpp"

namespace weightcast::benchmark {
namespace {

constexpr int kRanksPerNode = 8;

/// Its identifiers are random, as real ones are, so that they compress no better.
membership::Member make_member(int rank, const membership::Seat& seat) {
  const auto identifier = [](int seed) {
    std::mt19937_64 dice(seed);
    return text(std::hex, dice(), dice());
  };
  const int node = rank / kRanksPerNode;
  return {.host = text("node", node),
          .seat = seat,
          .memory_domain = identifier(-1 - node),
          .gpu = "GPU-" + identifier(rank),
          .nccl = {"a stand-in for NCCL's version and settings"},
          .engine_number = seat.engine};
}

Bytes pack_offers(const Model& model, const TrainerSizes& sizes, int rank) {
  plan::Manifest manifest;
  for (const LocalTensor& tensor : model.trainer_tensors(sizes, rank)) {
    for (const Part& part : tensor.parts) {
      manifest.entries.push_back({part.tensor, part.box});
    }
  }
  return membership::pack_manifest(manifest);
}

Bytes pack_wants(const Model& model, const RolloutSizes& sizes, int rank) {
  const NameSet nothing_frozen({});
  plan::Manifest manifest;
  for (const Parameter& parameter :
       allocate_parameters(model.rollout_tensors(sizes, rank), layout_rule("plain"), at::kMeta)) {
    receiver::describe(parameter, nothing_frozen, manifest);
  }
  return membership::pack_manifest(manifest);
}

void add_checksums(const plan::Plan& plan, std::vector<commit::Transferred>& answers) {
  std::set<std::pair<plan::Index, int>> seen;
  for (const plan::Bucket& bucket : plan.buckets) {
    if (seen.emplace(bucket.route, bucket.source).second) {
      const std::uint64_t digest = commit::route_key(bucket.route, bucket.source);
      answers[bucket.source].checksums.packed.push_back({bucket.route, bucket.source, digest});
      for (const int rank : plan.routes[bucket.route].receivers) {
        answers[rank].checksums.arrived.push_back({bucket.route, bucket.source, digest});
      }
    }
  }
}

void add_replica_digests(const plan::Roster& roster, const plan::Plan& plan,
                         std::vector<commit::Prepared>& answers) {
  std::set<plan::ReplicaSet> seen;
  for (const plan::Piece& piece : plan.pieces) {
    const std::optional<plan::ReplicaSet> set = replicas_of(roster, plan, piece);
    if (!set || !seen.insert(*set).second) {
      continue;
    }
    std::set<int> holders;
    for (const plan::ShardRef& offer : plan.offers(piece)) {
      const std::vector<int>& ranks = roster.groups()[offer.group].ranks;
      holders.insert(ranks.begin(), ranks.end());
    }
    for (const int rank : holders) {
      answers[rank].comparisons.replicas.push_back({*set, "", *set});
    }
  }
}

/// A schedule for every rank would take minutes, so only some are compared with the answers.
void compare_with_schedule(const PlannedJob& job, const plan::RankSchedule& schedule, int rank) {
  std::set<std::pair<plan::Index, int>> checksums;
  for (const plan::BucketOp& op : schedule.ops) {
    if (!op.packs.empty() || !op.unpacks.empty()) {
      checksums.emplace(op.route, op.source);
    }
  }
  std::set<plan::ReplicaSet> sets;
  for (const plan::Probe& probe : *schedule.probes) {
    if (probe.replica_key != 0) {
      sets.insert(probe.replicas);
    }
  }
  const commit::Checksums& answered = job.transferred[rank].checksums;
  require(checksums.size() == answered.packed.size() + answered.arrived.size() &&
              sets.size() == job.prepared[rank].comparisons.replicas.size(),
          text("rank ", rank, " answers as its schedule says"));
}

}  // namespace

PlannedJob::PlannedJob(const Model& model, const TrainerSizes& trainer, const RolloutSizes& rollout)
    : view{.transport = Transport::nccl} {
  model.check(trainer);
  model.check(rollout);
  for (int rank = 0; rank < trainer.ranks(); ++rank) {
    view.add(rank, make_member(rank, {std::nullopt, rank, trainer.ranks(), rollout.replicas}),
             pack_offers(model, trainer, rank), std::nullopt);
  }
  std::vector<Bytes> wants;
  const int per_engine = rollout.ranks_per_engine();
  for (int index = 0; index < rollout.ranks(); ++index) {
    if (index < per_engine) {
      wants.push_back(pack_wants(model, rollout, index));
    }
    const int rank = trainer.ranks() + index;
    view.add(rank, make_member(rank, {index / per_engine, index % per_engine, per_engine}),
             std::nullopt, wants[index % per_engine]);
  }

  const Options options{.transport = view.transport};
  const plan::Roster roster = make_roster(view, options);
  const plan::Plan plan = make_plan(roster, options);
  prepared.resize(size(), {.plan = digest_of(roster, plan)});
  transferred.resize(size());
  add_replica_digests(roster, plan, prepared);
  add_checksums(plan, transferred);
  for (const int rank : {0, size() - 1}) {
    compare_with_schedule(*this, make_schedule(roster, plan, rank, options.ring_slots), rank);
  }
}

}  // namespace weightcast::benchmark
