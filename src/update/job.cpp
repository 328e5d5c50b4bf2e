#include "update/job.hpp"

#include <algorithm>

#include "base/log.hpp"
#include "base/text.hpp"
#include "transport/nccl.hpp"
#include "update/courier.hpp"

namespace weightcast::update {
namespace {

constexpr std::size_t kCachedItineraries = 16;

std::optional<int> find_gpu(const std::optional<Trainer>& trainer,
                            const std::optional<Rollout>& rollout) {
  std::optional<int> gpu;
  const auto look_at = [&](const at::Tensor& tensor) {
    if (!gpu && tensor.defined() && tensor.is_cuda()) {
      gpu = tensor.get_device();
    }
  };
  if (rollout) {
    for (const Parameter& parameter : rollout->parameters) {
      std::ranges::for_each(parameter.runtime, look_at);
    }
  }
  if (trainer) {
    std::ranges::for_each(trainer->shards, look_at, &Shard::view);
  }
  return gpu;
}

/// The others wait for this rank even if its own join timeout is nonsense, so it has to tell them.
Seconds patience_of(const Options& options) {
  const bool is_sane = options.join_timeout > Seconds(0) && options.join_timeout.count() < 1e9;
  return is_sane ? options.join_timeout : Options().join_timeout;
}

}  // namespace

Job::Job(World::Backend& world, std::optional<Trainer> trainer, std::optional<Rollout> rollout,
         const Options& options)
    : rank(world.rank()), channel(world.open_channel()), options_(options) {
  Assembly assembly(world.open_channel(), rank, world.size(), patience_of(options));
  const std::vector<protocol::Hello> hellos =
      assembly.meet([&] { return take_roles(world, std::move(trainer), std::move(rollout)); });
  member = std::make_unique<protocol::Member>(form_team(hellos, options.timeout), rank);
  transport = choose_transport(hellos, options.transport);
  if (rank == 0 && transport == Transport::mpi && options.transport == Transport::automatic &&
      std::ranges::any_of(hellos, [](const auto& hello) { return !hello.gpu.empty(); })) {
    log::warn("NCCL needs a GPU of its own for every rank, so weights go over MPI, via the host");
  }
  roster_ = assembly.share_manifests(member->team());
  connect(world, assembly);
}

Job::~Job() {
  member->say_farewell();
  dispatch(*member, *channel);
}

Introduction Job::take_roles(const World::Backend& world, std::optional<Trainer> trainer,
                             std::optional<Rollout> rollout) {
  plan::check_options(options_);
  if (!options_.gpu) {
    options_.gpu = find_gpu(trainer, rollout);
  }
  device = device::open(options_.gpu);
  sums = std::make_unique<DigestSums>(device);

  Introduction introduction;
  introduction.hello = {.host = world.host(),
                        .gpu = device->identity(),
                        .has_nccl = transport::has_nccl(),
                        .engine = rollout ? rollout->engine : std::nullopt,
                        .settings = protocol::describe_settings(options_)};
  if (trainer) {
    source = std::make_unique<Source>(std::move(*trainer), rank, options_.gpu);
    introduction.trainer = source->manifest();
  }
  if (rollout) {
    target = std::make_unique<Target>(*rollout, rank, options_.gpu);
    engine = std::make_unique<Engine>(*rollout, rank, device);
    sleeper = std::make_unique<Sleeper>(Sleeper::Rank{rank, options_.gpu, options_.timeout, *device,
                                                      *target, *engine, source.get()},
                                        rollout->memory);
    introduction.rollout = target->manifest();
  }
  return introduction;
}

void Job::connect(World::Backend& world, Assembly& assembly) {
  const std::vector<Bytes> invitations = assembly.together("planning", [&] {
    connector = transport == Transport::nccl
                    ? transport::nccl_connector(options_.gpu.value_or(0), rank, world.size())
                    : world.host_connector();
    reserve_ring(itinerary(std::nullopt));
    return rank == 0 ? connector->invite() : Bytes();
  });
  try {
    assembly.together("connecting", [&] {
      wire.connection = connector->connect(invitations.front());
      const Clock::time_point deadline = deadline_in(options_.timeout);
      for (const Backoff backoff; !wire.connection->established(); backoff.pause()) {
        if (Clock::now() >= deadline) {
          throw LostRankError(
              rank, text("rank ", rank, " got no connection within ", options_.timeout.count(),
                         " s; check the network, or raise the timeout"));
        }
        std::ignore = wire.connection->poll();
      }
      return Bytes();
    });
  } catch (...) {
    wire.abort();
    throw;
  }
}

const plan::Itinerary& Job::itinerary(const plan::Subset& subset) {
  if (const auto cached = itineraries_.find(subset); cached != itineraries_.end()) {
    return cached->second;
  }
  if (itineraries_.size() == kCachedItineraries) {
    itineraries_.erase(std::next(itineraries_.begin()),
                       itineraries_.end());  // all but the full one
  }
  const plan::Plan plan = make_plan(roster_, options_, subset);
  if (rank == 0) {
    log::debug(text("planned ", plan.buckets.size(), " buckets in ", plan.rounds, " rounds and ",
                    plan.waves, " waves"));
  }
  return itineraries_[subset] = make_itinerary(roster_, plan, rank, options_.ring_slots);
}

void Job::reserve_ring(const plan::Itinerary& itinerary) {
  if (!wire.ring) {
    wire.ring = std::make_shared<Ring>();
  }
  Ring& ring = *wire.ring;
  if (ring.slot_bytes < itinerary.slot_bytes) {
    ring = {.slots = {}, .slot_bytes = itinerary.slot_bytes};
  }
  while (ring.slots.size() < itinerary.slots) {
    ring.slots.push_back(
        device->make_slot(static_cast<std::size_t>(ring.slot_bytes), connector->memory()));
  }
}

}  // namespace weightcast::update
