// The rollout's role, which lasts as long as its Broadcaster, under one trainer after another.
#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <set>
#include <string>
#include <vector>

#include "receiver/engine_thread.hpp"
#include "receiver/sleep_controller.hpp"
#include "receiver/unrounded.hpp"

namespace weightcast::receiver {

/// The trainer's distinct manifests, which are unpacked one at a time.
struct Offers {
  std::size_t count = 0;
  std::function<plan::Manifest(std::size_t)> unpack;
};

/// What a rollout rank needs to know of a trainer.
struct TrainerSummary {
  std::vector<TensorSpec> tensors;  ///< those that it does not ignore
  Rounded rounded;
  std::set<std::string> configs;
};

[[nodiscard]] TrainerSummary summarise(const Offers& offers);

/// Runs the hooks `check_config` and `get_parameters`, and adds the parameters to the rollout.
void learn_model(Rollout& rollout, const TrainerSummary& trainer, int rank);

class Receiver {
 public:
  /// The references, and `source` if the rank trains too, must outlive it.
  Receiver(Rollout& rollout, const int& rank, const Options& options,
           const std::shared_ptr<device::Device>& device, CheckedMutex& buffers_mutex,
           const sender::Source* source);

  /// Adapts to a later trainer, or refuses it with a PlanError.
  void follow(const TrainerSummary& trainer);
  /// Between updates, runs the `pause` or `resume` hook after the rank's isolation has changed.
  void follow_isolation() {
    const std::unique_lock lock = sleep.lock_state();
    engine.follow_isolation();
  }

  const std::optional<int> engine_number;
  Target target;
  Engine engine;
  SleepController sleep;
  /// Null unless the rank installs staged updates on request.
  const std::unique_ptr<EngineThread> engine_thread;
  // `forget_delta_base()` sets both. A delta's offer clears the first, and a full update the
  // second.
  std::atomic<bool> has_lost_delta_base = false;
  std::atomic<bool> has_lost_untrained = false;

 private:
  const int& rank_;
  std::function<void(const std::string&)> check_config_;
};

}  // namespace weightcast::receiver
