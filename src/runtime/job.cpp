#include "runtime/job.hpp"

#include <algorithm>
#include <unordered_set>

#include "base/text.hpp"
#include "binding/user_code.hpp"
#include "runtime/meeting/admission.hpp"
#include "runtime/meeting/meeting.hpp"
#include "runtime/progress_thread.hpp"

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

}  // namespace

Job::Job(World::Backend& backend, std::optional<Trainer> trainer, std::optional<Rollout> rollout,
         const Options& options)
    : world(backend), rank(backend.rank()), options_(options) {
  if (options.on_wait) {
    options_.on_wait = [this, hook = options.on_wait] {
      run_user_code(rank, hook, "the on_wait hook");
    };
  }
  const auto take_trainer = [&] {
    if (trainer && trainer->stream && options_.delta) {
      throw UsageError(
          "most of a Stream is read once engines have paused, too late for a delta; "
          "give shards, or turn delta off");
    }
    if (trainer) {
      source = std::make_unique<sender::Source>(std::move(*trainer), rank);
    }
  };
  meet(*this, {take_trainer, std::bind_front(&Job::take_rollout, this, std::ref(rollout))},
       on_wait());
}

Job::~Job() { say_farewell(/*on_purpose=*/false); }

/// Also opens the device, which a rollout's tensors decide.
void Job::take_rollout(std::optional<Rollout>& rollout, const std::vector<Replicas>& trainers) {
  if (rollout) {
    check_config_ = rollout->check_config;
    check_configs(trainers);
  }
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
  if (source) {
    scanner = std::make_unique<sender::Scanner>(*source, device, rank);
  }
  if (rollout) {
    if (world.door() != nullptr) {
      rollout->initial_version.reset();  // the job may have moved on from whatever it loaded
    }
    engine_number = rollout->engine ? rollout->engine : world.engine();
    target = std::make_unique<receiver::Target>(*rollout, rank, options_.gpu, options_.mode);
    avoid_rounding(trainers);
    engine = std::make_unique<receiver::Engine>(*rollout, rank, device);
    sleep_controller = std::make_unique<receiver::SleepController>(
        receiver::SleepController::Rank{rank, options_.gpu, options_.timeout, *device, *target,
                                        wire_mutex, *engine, source.get(), on_wait()},
        rollout->memory);
  }
}

void Job::check_configs(const std::vector<Replicas>& trainers) const {
  std::unordered_set<std::string_view> seen{""};
  for (const Replicas& replicas : trainers) {
    const std::string& config = replicas.manifest.config;
    std::optional<std::string> refusal;
    const auto check = [&] {
      try {
        check_config_(config);
      } catch (const ModelError& error) {
        refusal = error.what();
      }
    };
    if (check_config_ && seen.insert(config).second) {
      run_user_code(rank, check, "the check_config hook");
    }
    if (refusal) {
      throw PlanError(text("rank ", rank, ": ", *refusal));
    }
  }
}

void Job::avoid_rounding(const std::vector<Replicas>& trainers) const {
  receiver::Rounded rounded;
  for (const Replicas& replicas : trainers) {
    receiver::add_rounded(replicas.manifest, rounded);
  }
  target->avoid_rounding(rounded);
}

void Job::release() {
  const std::scoped_lock lock(wire_mutex);
  wire.connection.reset();  // before the ring that it borrows
  wire = {};
  scratch_memory = {};
  if (target) {
    target->free_shadows();
  }
}

void Job::leave() {
  turn_away_waiting_engines(*this);
  say_farewell(/*on_purpose=*/true);
  release();
  if (source) {
    stop_waiting();
  } else {
    retire(text("rank ", rank, " has left the job"));
  }
}

bool Job::lacks_trainer() const {
  return !is_over_ && !source && world.door() != nullptr &&
         (!participant || participant->may_get_new_trainer());
}

bool Job::meet_next_trainer(const std::stop_token& stop) try {
  forget_trainer();
  const bool only_polls = stop.stop_requested();
  try {
    if (!world.door()->rejoin(stop, on_wait())) {
      if (!stop.stop_requested()) {
        stop_waiting();
      }
      return false;
    }
  } catch (const TransportError&) {
    stop_waiting();
    throw;
  }
  {
    const std::unique_lock lock = sleep_controller->lock_state();
    rank = world.rank();
    target->drop();  // versions may go back, so no partial update may build on these weights
  }
  const auto follow = [&](const std::vector<Replicas>& trainers) {
    check_configs(trainers);
    const std::unique_lock lock = sleep_controller->lock_state();
    avoid_rounding(trainers);
  };
  meet(*this, {.take_rollout = follow}, [&] {
    if (stop.stop_requested() && !only_polls) {
      throw HookError(rank, text("rank ", rank, " was told to stop while it met the trainer"));
    }
    if (on_wait()) {
      on_wait()();
    }
  });
  return true;
} catch (const world::TurnedAway& refusal) {
  retire(refusal.what());
  throw DroppedError(rank, refusal.what());
}

bool Job::keeps_door() const {
  return rank == 0 && participant && participant->coordinator() != nullptr &&
         world.door() != nullptr;
}

void Job::forget_trainer() {
  const std::scoped_lock lock(wire_mutex);
  wire.abort();
  wire = {};
  epoch.reset();
  participant.reset();
  channel.reset();
  directory = {};
}

void Job::say_farewell(bool on_purpose) {
  if (keeps_door()) {
    world.door()->close();
  }
  if (participant) {
    participant->say_farewell(on_purpose);
    dispatch(*participant, *channel);
  }
}

void Job::retire(const std::string& reason) {
  is_over_ = true;
  const std::unique_lock lock = sleep_controller->lock_state();
  engine->retire(reason);
}

void Job::stop_waiting() {
  is_over_ = true;
  if (engine) {
    engine->close();
  }
}

}  // namespace weightcast::runtime
