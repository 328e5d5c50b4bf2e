#include "receiver/engine.hpp"

#include <utility>

#include "binding/user_code.hpp"

namespace weightcast::receiver {

Engine::Engine(const Rollout& rollout, const int& rank, std::shared_ptr<device::Device> device)
    : target_ready_(rollout.target_ready),
      pause_(rollout.pause),
      invalidate_caches_(rollout.invalidate_caches),
      finish_(rollout.finish),
      resume_(rollout.resume),
      rank_(rank),
      gate_(std::make_shared<Gate::State>(std::move(device), rollout.initial_version)) {}

void Engine::check_ready() const {
  if (target_ready_) {
    run_user_code(rank_, target_ready_, "the target_ready hook");
  }
}

void Engine::pause(std::uint64_t steps, const Wait& wait) {
  gate_->run_on_to(steps);
  wait([&] { return gate_->drained(); });
  run_pause_hook();
}

void Engine::run_pause_hook() {
  if (pause_ && !paused_) {
    run_user_code(rank_, pause_, "the pause hook");
  }
  paused_ = true;
}

void Engine::drop_caches() const {
  if (invalidate_caches_ && !asleep_) {
    run_user_code(rank_, invalidate_caches_, "the invalidate_caches hook");
  }
}

void Engine::finish() const {
  if (finish_) {
    run_user_code(rank_, finish_, "the finish hook");
  }
}

void Engine::resume(Version version) {
  gate_->set_version(version);
  gate_->set_isolated(false);
  weights_lost_ = false;
  back_out();
}

void Engine::retire(std::string reason) {
  invalidate();
  gate_->close(std::move(reason));
  gate_->release();
  run_pause_hook();
}

void Engine::evict(std::string reason) {
  gate_->close(std::move(reason));
  gate_->set_isolated(true);
}

void Engine::lose_weights() {
  invalidate();
  weights_lost_ = true;
}

void Engine::back_out() {
  if (asleep_) {
    gate_->set_refusal("the engine is asleep; wake both weights and kv_cache before generating");
  } else {
    gate_->set_refusal(weights_lost_ ? "sleep(2) dropped the weights; send a full update" : "");
  }
  gate_->release();
  const std::optional<Version> version = gate_->version();
  if (version && !asleep_ && std::exchange(paused_, false) && resume_) {
    run_user_code(rank_, [&] { resume_(*version); }, "the resume hook");
  }
}

}  // namespace weightcast::receiver
