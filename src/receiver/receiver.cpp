#include "receiver/receiver.hpp"

#include <algorithm>
#include <unordered_set>

#include "binding/user_code.hpp"

namespace weightcast::receiver {
namespace {

void check_configs(const std::function<void(const std::string&)>& hook,
                   const TrainerSummary& trainer, int rank) {
  for (const std::string& config : trainer.configs) {
    std::optional<std::string> refusal;
    const auto check = [&] {
      try {
        hook(config);
      } catch (const ModelError& error) {
        refusal = error.what();
      }
    };
    if (hook && !config.empty()) {
      run_user_code(rank, check, "the check_config hook");
    }
    if (refusal) {
      throw PlanError(text("rank ", rank, ": ", *refusal));
    }
  }
}

}  // namespace

TrainerSummary summarise(const Offers& offers) {
  TrainerSummary summary;
  std::unordered_set<std::string> names;
  for (std::size_t index = 0; index < offers.count; ++index) {
    const plan::Manifest manifest = offers.unpack(index);
    for (const plan::Manifest::Entry& entry : manifest.entries) {
      if (!entry.exempt && names.insert(entry.tensor.name).second) {
        summary.tensors.push_back(entry.tensor);
      }
    }
    add_rounded(manifest, summary.rounded);
    summary.configs.insert(manifest.config);
  }
  return summary;
}

void learn_model(Rollout& rollout, const TrainerSummary& trainer, int rank) {
  check_configs(rollout.check_config, trainer, rank);
  if (rollout.get_parameters) {
    const auto learn = [&] {
      std::ranges::move(rollout.get_parameters(trainer.tensors),
                        std::back_inserter(rollout.parameters));
    };
    run_user_code(rank, learn, "the get_parameters hook");
  }
}

Receiver::Receiver(Rollout& rollout, const int& rank, const Options& options,
                   const std::shared_ptr<device::Device>& device, CheckedMutex& buffers_mutex,
                   const sender::Source* source)
    : engine_number(rollout.engine),
      target(rollout, rank, options, *device),
      engine(rollout, rank, device),
      sleep({rank, options.gpu, options.timeout, *device, target, buffers_mutex, engine, source,
             options.on_wait},
            rollout.memory),
      engine_thread(options.mode == Mode::staged && rollout.installs_on_request
                        ? std::make_unique<EngineThread>()
                        : nullptr),
      rank_(rank),
      check_config_(rollout.check_config) {}

void Receiver::follow(const TrainerSummary& trainer) {
  check_configs(check_config_, trainer, rank_);
  const std::unique_lock lock = sleep.lock_state();
  target.avoid_rounding(trainer.rounded);
}

}  // namespace weightcast::receiver
