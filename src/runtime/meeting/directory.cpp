#include "runtime/meeting/directory.hpp"

#include <algorithm>
#include <set>
#include <utility>

#include "base/build_id.hpp"
#include "base/limits.hpp"
#include "base/text.hpp"

namespace weightcast::runtime {
namespace {

struct Record {
  std::vector<plan::Manifest> new_manifests;
  commit::Hellos hellos;
  std::map<int, std::uint32_t> rollouts;  ///< each rank's, with the new ones at the end
};
auto fields(Is<Record> auto& it) { return std::tie(it.new_manifests, it.hellos, it.rollouts); }

/// Lists by rank are as long as the highest one.
constexpr int kRankNumbers = 4 * kMaxRanks;  // both sides, and those that came and went

void require(bool is_sound) {
  if (!is_sound) {
    throw Failure("the list of the job's ranks is malformed; check that all ranks run one release");
  }
}

/// Each rank that has the role is in one group, and no other rank is in any.
void check_groups(const commit::Hellos& hellos, const std::vector<Replicas>& groups,
                  bool commit::Hello::* role) {
  std::set<int> ranks;
  for (const Replicas& replicas : groups) {
    for (const int rank : replicas.ranks) {
      require(hellos.contains(rank) && hellos.at(rank).*role && ranks.insert(rank).second);
    }
  }
  require(std::ssize(ranks) ==
          std::ranges::count_if(hellos, [&](const auto& it) { return it.second.*role; }));
}

/// For what came from another rank, before any of its numbers is used as an index.
void check_ranks(const Directory& directory) {
  const commit::Hellos& hellos = directory.hellos;
  require(!hellos.empty() && hellos.begin()->first >= 0 && hellos.rbegin()->first < kRankNumbers);
  require(std::ranges::none_of(directory.trainers, [](auto& it) { return it.ranks.empty(); }));
  check_groups(hellos, directory.trainers, &commit::Hello::is_trainer);
  check_groups(hellos, directory.rollouts, &commit::Hello::is_rollout);
}

}  // namespace

Bytes Directory::record(const std::map<int, Introduction>& engine) const {
  Record record;
  std::vector<plan::Manifest>& added = record.new_manifests;
  for (const auto& [rank, introduction] : engine) {
    const plan::Manifest& manifest = introduction.manifest;
    auto index = std::ranges::find(rollouts, manifest, &Replicas::manifest) - rollouts.begin();
    if (index == std::ssize(rollouts)) {
      index += std::ranges::find(added, manifest) - added.begin();
    }
    if (index == std::ssize(rollouts) + std::ssize(added)) {
      added.push_back(manifest);
    }
    record.hellos[rank] = introduction.hello;
    record.rollouts[rank] = static_cast<std::uint32_t>(index);
  }
  return encode(record);
}

void Directory::apply(const Bytes& record) {
  auto content = decode<Record>(record);
  for (plan::Manifest& manifest : content.new_manifests) {
    rollouts.push_back({std::move(manifest), {}});
  }
  for (const auto& [rank, index] : content.rollouts) {
    require(index < rollouts.size());
    std::vector<int>& ranks = rollouts[index].ranks;
    ranks.insert(std::ranges::upper_bound(ranks, rank), rank);
  }
  hellos.merge(content.hellos);
  ++records;
}

void Directory::follow(const commit::Charter& charter) {
  require(charter.first_record <= records);
  while (records < charter.first_record + charter.records.size()) {
    apply(charter.records[records - charter.first_record]);
  }
  std::erase_if(hellos, [&](const auto& it) { return !charter.team.has(it.first); });
  for (Replicas& replicas : rollouts) {
    std::erase_if(replicas.ranks, [&](int rank) { return !hellos.contains(rank); });
  }
  check_ranks(*this);
}

plan::Roster make_roster(const commit::Hellos& hellos, const std::vector<Replicas>& trainers,
                         const std::vector<Replicas>& rollouts, const Options& options,
                         Transport transport) {
  std::vector<int> nodes = commit::number_nodes(hellos);
  std::vector<int> engines(nodes.size());
  const commit::Team team = form_team(hellos);
  for (const auto& [rank, mate] : team.mates) {
    engines[rank] = mate.engine.value_or(rank);
  }
  plan::Roster roster(std::move(nodes), std::move(engines),
                      {find_ring_groups(hellos, options, transport), transport == Transport::nccl});
  // Tensors travel in the order first named, so the engines' parameters fill one after another.
  for (const auto& [manifest, ranks] : rollouts) {
    if (!ranks.empty()) {
      roster.add(plan::Side::rollout, manifest, ranks);
    }
  }
  for (const auto& [manifest, ranks] : trainers) {
    roster.add(plan::Side::trainer, manifest, ranks);
  }
  return roster;
}

Bytes write_briefing(const Directory& directory) {
  Encoder encoder;
  encoder.put(build_id());
  encoder.put(directory.transport);
  encoder.put(directory.hellos);
  encoder.put(directory.trainers);
  encoder.put(directory.rollouts);
  return std::move(encoder).take();
}

Directory read_briefing(const Bytes& briefing) {
  Decoder decoder(briefing);
  if (const auto build = decoder.next<BuildId>(); build != build_id()) {
    throw PlanError(different_builds("the trainer", build, "this rank", build_id()));
  }
  Directory directory;
  decoder.get(directory.transport);
  decoder.get(directory.hellos);
  decoder.get(directory.trainers);
  decoder.get(directory.rollouts);
  decoder.finish();
  check_ranks(directory);
  return directory;
}

}  // namespace weightcast::runtime
