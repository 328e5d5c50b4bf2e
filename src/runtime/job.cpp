#include "runtime/job.hpp"

#include "base/text.hpp"
#include "binding/user_code.hpp"
#include "control/tcp_endpoint.hpp"
#include "layout/views.hpp"
#include "membership/manifests.hpp"
#include "membership/topology.hpp"
#include "runtime/join.hpp"
#include "runtime/update.hpp"
#include "transport/nccl.hpp"

namespace weightcast::runtime {
namespace {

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

void record_on_foreign_devices(const std::vector<Parameter>& parameters, device::Device& device) {
  for (const Parameter& parameter : parameters) {
    for (const at::Tensor& tensor : parameter.runtime) {
      if (is_foreign(tensor)) {
        device.also_record_on(tensor.device());
      }
    }
  }
}

void check_trainer(const Trainer& trainer, const Options& options) {
  if (trainer.stream && options.delta) {
    throw UsageError(
        "a Stream cannot be sent as a delta, because most of it is read only after the engines "
        "have paused; "
        "give shards, or turn delta off");
  }
}

}  // namespace

Job::Job(World::Backend& world, std::optional<Trainer> trainer, std::optional<Rollout> rollout,
         const Options& options)
    : world_(world),
      rank_(world.rank()),
      options_(options),
      admission_(options, world.host_transport()) {
  options_.on_wait = as_user_code(rank_, options.on_wait, "the on_wait hook");
  if (trainer) {
    servers_ = trainer->servers;
  }
  const auto offer = [&]() -> std::optional<Bytes> {
    if (!trainer && rank_ == 0 && world_.is_star()) {
      throw UsageError("trainer rank 0 of a World over a store leads the job; give it a Trainer");
    }
    if (!trainer) {
      return std::nullopt;
    }
    check_trainer(*trainer, options_);
    sender_ = std::make_unique<Sender>(std::move(*trainer), rank_);
    return membership::pack_manifest(sender_->source.manifest());
  };
  try {
    join_trainer(offer, std::bind_front(&Job::take_roles, this, std::ref(rollout)),
                 options_.on_wait);
  } catch (const DroppedError& refusal) {
    throw PlanError(refusal.what());
  }
}

void Job::join_trainer(const std::function<std::optional<Bytes>()>& offer,
                       const std::function<void(const receiver::Offers&)>& take_roles,
                       std::function<void()> on_wait) try {
  commit::Rules rules{.timeout = options_.timeout,
                      .mode = options_.mode,
                      .min_engines = options_.min_engines,
                      .is_traced = !options_.trace.empty()};
  for (const Server& server : servers_) {
    rules.servers[server.engine] = server.name;
  }
  membership::JoinService::Config config = require_all(world_);
  if (world_.is_elastic()) {
    config.required = world_.self().seat.size;
    config.engines = world_.self().seat.engines;
  }
  config.servers = rules.servers;
  config.settings = membership::describe_settings(options_);
  config.settle = std::bind_front(&membership::Admission::settle, &admission_);
  progress_ = std::make_unique<ProgressThread>(world_.open_channel(), std::move(rules), rank_,
                                               std::move(config));

  const auto describe_rank = [&](const membership::JobConfig& job, membership::Member& member) {
    is_coordinator_ = job.coordinator == rank_;
    take_roles({job.offers.size(),
                [&](std::size_t it) { return membership::unpack_manifest(job.offers[it]); }});
    describe(member);
    return receiver_ ? std::optional(membership::pack_manifest(receiver_->target.manifest()))
                     : std::nullopt;
  };
  Options joining = options_;
  joining.on_wait = std::move(on_wait);
  const membership::Accepted accepted = join(*progress_, world_, joining, {offer, describe_rank});
  transport_ = accepted.transport;
  if (receiver_ && !sender_) {
    receiver::Engine& engine = receiver_->engine;
    Lease lease{.on_isolation = std::bind_front(&receiver::Engine::set_isolated, &engine),
                .on_eviction = [&engine](const std::string& reason) { engine.evict(reason); }};
    if (options_.min_engines || world_.is_elastic()) {
      // The lease must run out before a silent rank 0 is taken for dead.
      lease.duration = std::clamp<Seconds>(options_.timeout, 3 * control::kTcpHeartbeat,
                                           control::kHostTimeout * 4 / 5);
    }
    progress_->hold_lease(std::move(lease));
  }
  if (accepted.is_initial) {
    set_up(*this, joining.on_wait, world_.is_elastic());
  }
} catch (...) {
  const auto was_left_out = [](commit::RankProtocol& it) { return it.was_left_out(); };
  const bool is_left_behind = receiver_ && progress_ && progress_->with_protocol(was_left_out);
  coordinator_state_.reset();
  progress_.reset();
  {
    const std::scoped_lock lock(buffers_.mutex);
    buffers_.wire.abort();
  }
  if (is_left_behind && world_.self().seat.is_returning) {
    suspend();
  }
  throw;
}

/// Also opens the device, which a rollout's tensors decide.
void Job::take_roles(std::optional<Rollout>& rollout, const receiver::Offers& offers) {
  receiver::TrainerSummary trainer;
  if (rollout) {
    trainer = receiver::summarise(offers);
    receiver::learn_model(*rollout, trainer, rank_);
    options_.gpu = options_.gpu ? options_.gpu : find_gpu(rollout->parameters);
  }
  if (sender_) {
    options_.gpu = options_.gpu ? options_.gpu : sender_->source.gpu();
    sender_->source.work_with(options_.gpu);
  }
  device_ = device::open(options_.gpu);
  if (rollout) {
    record_on_foreign_devices(rollout->parameters, *device_);
  }
  if (const auto foreign = sender_ ? sender_->source.foreign_device() : std::nullopt) {
    device_->also_record_on(*foreign);
  }
  sums_ = std::make_unique<DigestSums>(device_);
  if (sender_) {
    sender_->scanner = std::make_unique<sender::Scanner>(sender_->source, device_, rank_);
  }
  if (rollout) {
    if (world_.is_elastic()) {
      rollout->initial_version.reset();  // the job may have moved on from whatever it loaded
    }
    rollout->engine = rollout->engine ? rollout->engine : world_.self().seat.engine;
    receiver_ = std::make_unique<receiver::Receiver>(
        *rollout, rank_, options_, device_, buffers_.mutex, sender_ ? &sender_->source : nullptr);
    receiver_->target.avoid_rounding(trainer.rounded);
  }
}

void Job::describe(membership::Member& member) const {
  transport::NcclSetup nccl = transport::describe_nccl();
  member.memory_domain = device::memory_domain();
  member.gpu = device_->identity();
  member.nccl = std::move(nccl.everywhere);
  member.nccl_on_host = std::move(nccl.on_one_host);
  member.switch_links = nccl.may_use_nvlink ? device_->switch_links() : 0;
  member.engine_number = receiver_ ? receiver_->engine_number : std::nullopt;
}

void Job::init_coordinator_state() {
  if (is_coordinator_ && !coordinator_state_) {
    coordinator_state_ = std::make_unique<CoordinatorState>(std::move(servers_), *progress_,
                                                            admission_, options_.timeout);
    if (!options_.trace.empty()) {
      coordinator_state_->trace.emplace(options_.trace);
    }
  }
}

void Job::begin_epoch(membership::View view) {
  progress_->abort(buffers_.wire);
  buffers_.wire = {};
  transport_ = view.transport;
  epoch_ = std::make_unique<EpochState>(std::move(view), world_, options_);
}

void Job::release() {
  const std::scoped_lock lock(buffers_.mutex);
  buffers_.wire.connection.reset();  // before the ring that it borrows
  buffers_.wire = {};
  buffers_.gpu_patches.reset();
  if (receiver_) {
    receiver_->target.free_shadows();
  }
}

void Job::leave() {
  if (progress_) {
    progress_->leave(/*on_purpose=*/true);
  }
  release();
  if (sender_) {
    stop_waiting();
  } else {
    retire(text("rank ", rank_, " has left the job"));
  }
}

bool Job::lacks_trainer() const {
  const auto may_get_new = [](commit::RankProtocol& it) {
    return it.participant().may_get_new_trainer();
  };
  return !is_over_ && !sender_ && world_.is_elastic() &&
         (!progress_ || progress_->with_protocol(may_get_new));
}

bool Job::join_next_trainer(const std::stop_token& stop) try {
  progress_.reset();
  {
    const std::scoped_lock lock(buffers_.mutex);
    buffers_.wire.abort();
    buffers_.wire = {};
    epoch_.reset();
  }
  const bool only_polls = stop.stop_requested();
  try {
    if (!world_.rejoin(stop, options_.on_wait)) {
      if (!stop.stop_requested()) {
        stop_waiting();
      }
      return false;
    }
  } catch (const TransportError&) {
    stop_waiting();
    throw;
  } catch (const PlanError&) {
    suspend();
    throw;
  }
  {
    const std::unique_lock lock = receiver_->sleep.lock_state();
    rank_ = world_.rank();
    // Versions may go back, so no partial update may build on these weights.
    receiver_->target.drop();
  }
  const auto on_wait = [&] {
    if (stop.stop_requested() && !only_polls) {
      throw HookError(rank_, text("rank ", rank_, " was told to stop while it joined the trainer"));
    }
    if (options_.on_wait) {
      options_.on_wait();
    }
  };
  join_trainer(
      [] { return std::nullopt; },
      [&](const receiver::Offers& offers) { receiver_->follow(receiver::summarise(offers)); },
      on_wait);
  return true;
} catch (const DroppedError& refusal) {
  retire(refusal.what());
  throw DroppedError(rank_, refusal.what());
}

/// Closes the gate after a trainer has refused this engine, since that trainer may update the other
/// engines. A later trainer may still admit this one.
void Job::suspend() {
  receiver_->engine.set_isolated(true);
  receiver_->follow_isolation();
}

void Job::retire(const std::string& reason) {
  is_over_ = true;
  const std::unique_lock lock = receiver_->sleep.lock_state();
  receiver_->engine.retire(reason);
}

void Job::stop_waiting() {
  is_over_ = true;
  if (receiver_) {
    receiver_->engine.close();
  }
}

}  // namespace weightcast::runtime
