#include "runtime/epoch_state.hpp"

#include <utility>

#include "base/log.hpp"
#include "base/text.hpp"
#include "transport/among.hpp"
#include "transport/nccl.hpp"

namespace weightcast::runtime {
namespace {

constexpr std::size_t kCachedSchedules = 16;

std::unique_ptr<transport::Connector> nccl_among(std::vector<int> ranks, const plan::Roster& roster,
                                                 const commit::Hellos& hellos, int rank,
                                                 std::optional<int> gpu) {
  std::erase_if(ranks, [&](int other) { return !roster.sharing().on_wire(other); });
  const int channels = commit::choose_nccl_channels(hellos, ranks);
  if (rank == ranks.front()) {
    log::debug(text("NCCL gets ", channels, " channels for each peer on another node"));
  }
  return transport::connector_among(std::move(ranks), rank, [&](int number, int size) {
    return transport::nccl_connector(gpu.value_or(0), number, size, channels);
  });
}

plan::Roster roster_of(const commit::Team& team, const Directory& directory,
                       const Options& options) {
  plan::Roster roster = make_roster(directory.hellos, directory.trainers, directory.rollouts,
                                    options, directory.transport);
  roster.pin(team.pinned);
  return roster;
}

}  // namespace

EpochState::EpochState(commit::Team members, const Directory& directory, World::Backend& world,
                       const Options& options)
    : team(std::move(members)),
      roster(roster_of(team, directory, options)),
      connector(directory.transport == Transport::nccl
                    ? nccl_among(team.ranks(), roster, directory.hellos, world.rank(), options.gpu)
                    : world.host_connector(team.ranks())),
      local_peers(roster.sharing(), world.rank()),
      rank_(world.rank()),
      options_(options) {
  options_.transport = directory.transport;
}

const plan::RankSchedule& EpochState::schedule(const plan::Subset& subset) {
  if (const auto cached = schedules_.find(subset); cached != schedules_.end()) {
    return cached->second;
  }
  if (schedules_.size() == kCachedSchedules) {
    std::erase_if(schedules_, [](const auto& it) { return it.first.has_value(); });
  }
  const plan::Plan plan = make_plan(roster, options_, subset);
  if (rank_ == 0) {
    log::debug(text("planned ", plan.buckets.size(), " buckets in ", plan.rounds, " rounds and ",
                    plan.waves, " waves"));
  }
  return schedules_[subset] = make_schedule(roster, plan, rank_, options_.ring_slots);
}

}  // namespace weightcast::runtime
