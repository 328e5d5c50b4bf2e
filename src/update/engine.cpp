#include "update/engine.hpp"

#include <utility>

#include "update/user_code.hpp"

namespace weightcast::update {

Engine::Engine(const Rollout& rollout, int rank, std::shared_ptr<device::Device> device)
    : pause_(rollout.pause),
      invalidate_caches_(rollout.invalidate_caches),
      resume_(rollout.resume),
      rank_(rank),
      gate_(std::make_shared<Gate::State>(std::move(device), rollout.initial_version)) {}

std::uint64_t Engine::hold() {
  held_since_ = Clock::now();
  return gate_->hold();
}

void Engine::pause(std::uint64_t steps, Courier& courier) {
  gate_->run_on_to(steps);
  courier.await([&] { return gate_->drained(); });
  if (pause_ && !paused_) {
    run_user_code(rank_, pause_, "the pause hook");
  }
  paused_ = true;
}

void Engine::drop_caches() const {
  if (invalidate_caches_) {
    run_user_code(rank_, invalidate_caches_, "the invalidate_caches hook");
  }
}

Seconds Engine::resume(Version version) {
  gate_->set_version(version);
  back_out();
  return Clock::now() - held_since_;
}

void Engine::back_out() {
  gate_->release();
  const std::optional<Version> version = gate_->version();
  if (version && std::exchange(paused_, false) && resume_) {
    run_user_code(rank_, [&] { resume_(*version); }, "the resume hook");
  }
}

}  // namespace weightcast::update
