#include "runtime/epoch_state.hpp"

#include <utility>

#include "base/log.hpp"
#include "base/text.hpp"
#include "membership/manifests.hpp"
#include "membership/topology.hpp"
#include "transport/among.hpp"
#include "transport/nccl.hpp"
#include "transport/ucx.hpp"

namespace weightcast::runtime {
namespace {

constexpr std::size_t kCachedSchedules = 16;

std::unique_ptr<transport::Connector> nccl_among(const membership::View& view,
                                                 std::vector<int> ranks, int rank,
                                                 std::optional<int> gpu) {
  const int channels = membership::choose_nccl_channels(view.members, ranks);
  if (rank == ranks.front()) {
    log::debug(text("NCCL gets ", channels, " channels for each peer on another node"));
  }
  return transport::connector_among(std::move(ranks), rank, [&](int number, int size) {
    return transport::nccl_connector(gpu.value_or(0), number, size, channels);
  });
}

std::unique_ptr<transport::Connector> make_connector(const membership::View& view,
                                                     const plan::Sharing& sharing,
                                                     World::Backend& world,
                                                     std::optional<int> gpu) {
  if (view.transport == world.host_transport()) {
    return world.host_connector(view);
  }
  if (!sharing.uses_transport(world.rank())) {
    return transport::null_connector();
  }
  std::vector<int> ranks = view.ranks();
  std::erase_if(ranks, [&](int rank) { return !sharing.uses_transport(rank); });
  if (view.transport == Transport::nccl) {
    return nccl_among(view, std::move(ranks), world.rank(), gpu);
  }
  const bool is_on_gpus = membership::has_rings_on_gpus(view.members, view.transport);
  return transport::ucx_connector(ranks, world.rank(), gpu,
                                  is_on_gpus ? device::Memory::gpu : device::Memory::host);
}

}  // namespace

EpochState::EpochState(membership::View members, World::Backend& world, Options options)
    : view(std::move(members)),
      roster(make_roster(view, options)),
      omission(find_omission(roster, world.rank())),
      connector(make_connector(view, roster.sharing(), world, options.gpu)),
      local_peers(roster.sharing(), world.rank()),
      rank_(world.rank()),
      options_(std::move(options)) {
  options_.transport = view.transport;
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
  plan::RankSchedule made = make_schedule(roster, plan, rank_, options_.ring_slots);
  if (omission && subset == omission->sent) {
    omission->add_probes(schedule(std::nullopt), made);
  }
  return schedules_[subset] = std::move(made);
}

}  // namespace weightcast::runtime
