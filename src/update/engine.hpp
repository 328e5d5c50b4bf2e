// Stops and restarts generation on this rank, through the gate and through the engine's own hooks.
#pragma once

#include <functional>
#include <memory>

#include "update/courier.hpp"
#include "update/gate_state.hpp"
#include "weightcast/broadcaster.hpp"

namespace weightcast::update {

/// An update calls these in order, or ends early with `back_out`.
class Engine {
 public:
  Engine(const Rollout& rollout, int rank, std::shared_ptr<device::Device> device);
  Engine(const Engine&) = delete;
  Engine& operator=(const Engine&) = delete;
  ~Engine() { close(); }

  /// Returns how many steps have begun.
  [[nodiscard]] std::uint64_t hold();
  void pause(std::uint64_t steps, Courier& courier);
  /// The weights are no longer whole, so only `resume` can open the gate again.
  void shut() { gate_->set_version(std::nullopt); }
  void drop_caches() const;
  /// Returns how long generation was held up.
  Seconds resume(Version version);

  /// Goes back to generating, unless the gate is shut.
  void back_out();
  void close() { gate_->close(); }

  [[nodiscard]] Gate gate() const { return Gate(gate_); }

 private:
  std::function<void()> pause_;
  std::function<void()> invalidate_caches_;
  std::function<void(Version)> resume_;
  int rank_;
  std::shared_ptr<Gate::State> gate_;
  bool paused_ = false;  // the resume hook is owed
  Clock::time_point held_since_;
};

}  // namespace weightcast::update
