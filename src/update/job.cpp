#include "update/job.hpp"

#include <algorithm>
#include <unordered_set>

#include "base/log.hpp"
#include "base/text.hpp"
#include "transport/among.hpp"
#include "transport/nccl.hpp"
#include "update/courier.hpp"
#include "update/user_code.hpp"

namespace weightcast::update {
namespace {

constexpr std::size_t kCachedItineraries = 16;

std::optional<int> find_gpu(const std::vector<Parameter>& parameters) {
  for (const Parameter& parameter : parameters) {
    for (const at::Tensor& tensor : parameter.runtime) {
      if (tensor.defined() && tensor.is_cuda()) {
        return tensor.get_device();
      }
    }
  }
  return std::nullopt;
}

std::vector<TensorSpec> offered_by(const std::vector<Replicas>& trainers) {
  std::vector<TensorSpec> offered;
  std::unordered_set<std::string_view> names;
  for (const Replicas& replicas : trainers) {
    for (const plan::Manifest::Entry& entry : replicas.manifest.entries) {
      if (!entry.exempt && names.insert(entry.tensor.name).second) {
        offered.push_back(entry.tensor);
      }
    }
  }
  return offered;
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
  if (options.on_wait) {
    options_.on_wait = [rank = rank, hook = options.on_wait] {
      run_user_code(rank, hook, "the on_wait hook");
    };
  }
  Assembly assembly(world.open_channel(), rank, world.size(), patience_of(options),
                    Lookout(on_wait()));
  const std::vector<Replicas> trainers = assembly.share([&] {
    plan::check_options(options_);
    if (trainer) {
      source = std::make_unique<Source>(std::move(*trainer), rank);
    }
    return source ? std::optional(source->manifest()) : std::nullopt;
  });
  const std::vector<Replicas> rollouts = assembly.share([&] {
    take_rollout(rollout, trainers);
    return target ? std::optional(target->manifest()) : std::nullopt;
  });

  const std::vector<protocol::Hello> hellos =
      meet(world, rollout && rollout->engine ? rollout->engine : world.engine(), assembly);
  member = std::make_unique<protocol::Member>(form_team(hellos, options.timeout), rank);
  transport = choose_transport(hellos, options, world.host_transport());
  if (rank == 0 && transport != Transport::nccl && options.transport == Transport::automatic &&
      std::ranges::any_of(hellos, [](const auto& hello) { return !hello.gpu.empty(); })) {
    log::warn(text("weights go over ", protocol::name_of(transport), ", via the host, because ",
                   obstacle_to_nccl(hellos, options).value()));
  }

  roster_ =
      plan::Roster(protocol::number_nodes(hellos), member->team().engines,
                   {find_neighbourhoods(hellos, options, transport), transport == Transport::nccl});
  // Tensors travel in the order first named, so the engines' parameters fill one after another.
  for (const auto& [manifest, ranks] : rollouts) {
    roster_.add(plan::Side::rollout, manifest, ranks);
  }
  for (const auto& [manifest, ranks] : trainers) {
    roster_.add(plan::Side::trainer, manifest, ranks);
  }
  connect(world, assembly);
}

Job::~Job() {
  member->say_farewell();
  dispatch(*member, *channel);
}

/// Also opens the device, which a rollout's tensors decide.
void Job::take_rollout(std::optional<Rollout>& rollout, const std::vector<Replicas>& trainers) {
  if (rollout && rollout->get_parameters) {
    const auto learn = [&] {
      std::ranges::move(rollout->get_parameters(offered_by(trainers)),
                        std::back_inserter(rollout->parameters));
    };
    run_user_code(rank, learn, "the get_parameters hook");
  }
  if (!options_.gpu && rollout) {
    options_.gpu = find_gpu(rollout->parameters);
  }
  if (source) {
    options_.gpu = options_.gpu ? options_.gpu : source->gpu();
    source->work_with(options_.gpu);
  }
  device = device::open(options_.gpu);
  sums = std::make_unique<DigestSums>(device);
  if (rollout) {
    target = std::make_unique<Target>(*rollout, rank, options_.gpu);
    engine = std::make_unique<Engine>(*rollout, rank, device);
    sleeper = std::make_unique<Sleeper>(Sleeper::Rank{rank, options_.gpu, options_.timeout, *device,
                                                      *target, *engine, source.get(), on_wait()},
                                        rollout->memory);
  }
}

std::vector<protocol::Hello> Job::meet(const World::Backend& world,
                                       std::optional<int> engine_number, Assembly& assembly) const {
  const auto greet = [&] {
    return encode(protocol::Hello{.host = world.host(),
                                  .memory_domain = device::memory_domain(),
                                  .gpu = device->identity(),
                                  .nccl = transport::describe_nccl(),
                                  .is_trainer = source != nullptr,
                                  .is_rollout = target != nullptr,
                                  .engine = target ? engine_number : std::nullopt,
                                  .settings = protocol::describe_settings(options_)});
  };
  std::vector<protocol::Hello> hellos;
  for (const Bytes& hello : assembly.together("introducing itself", greet)) {
    hellos.push_back(decode<protocol::Hello>(hello));
  }
  return hellos;
}

std::unique_ptr<transport::Connector> Job::make_connector(World::Backend& world) const {
  if (transport != Transport::nccl) {
    return world.host_connector();
  }
  std::vector<int> on_wire;
  for (int other = 0; other < roster_.size(); ++other) {
    if (roster_.sharing().on_wire(other)) {
      on_wire.push_back(other);
    }
  }
  return transport::connector_among(
      std::move(on_wire), rank,
      std::bind_front(transport::nccl_connector, options_.gpu.value_or(0)));
}

void Job::connect(World::Backend& world, Assembly& assembly) {
  const std::vector<Bytes> boards = assembly.together("planning", [&] {
    connector = make_connector(world);
    neighbours = std::make_unique<Neighbours>(roster_.sharing(), rank);
    reserve_ring(itinerary(std::nullopt));
    return neighbours->address();
  });
  const int coordinator = member->team().coordinator;
  const std::vector<Bytes> invitations = assembly.together("meeting its neighbours", [&] {
    neighbours->meet(boards);
    return rank == coordinator ? connector->invite() : Bytes();
  });
  try {
    assembly.together("connecting", [&] {
      wire.connection = connector->connect(invitations[coordinator]);
      const Clock::time_point deadline = deadline_in(options_.timeout);
      Lookout lookout(on_wait());
      for (const Backoff backoff; !wire.connection->established(); backoff.pause()) {
        lookout.look();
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
  if (ring.slot_bytes >= itinerary.slot_bytes && ring.slots.size() >= itinerary.slots) {
    return;
  }
  const std::size_t slots = std::max<std::size_t>(ring.slots.size(), itinerary.slots);
  const std::int64_t slot_bytes = std::max(ring.slot_bytes, itinerary.slot_bytes);
  ring = {};  // first, to make room
  ring = neighbours->any() ? make_shared_ring(*device, slots, slot_bytes)
                           : make_private_ring(*device, slots, slot_bytes, connector->memory());
}

void Job::release() {
  const std::scoped_lock lock(wire_mutex);
  wire.connection.reset();  // before the ring that it borrows
  wire.ring.reset();
}

}  // namespace weightcast::update
