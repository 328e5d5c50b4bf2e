// Stops and restarts generation on this rank, through the gate and through the engine's own hooks.
#pragma once

#include <functional>
#include <memory>

#include "update/gate_state.hpp"
#include "update/wait.hpp"
#include "weightcast/broadcaster.hpp"

namespace weightcast::update {

/// An update calls these in order, or ends early with `back_out`. A sleep holds, pauses and backs
/// out.
class Engine {
 public:
  Engine(const Rollout& rollout, int rank, std::shared_ptr<device::Device> device);
  Engine(const Engine&) = delete;
  Engine& operator=(const Engine&) = delete;
  ~Engine() { close(); }

  void check_ready() const;
  /// Returns how many steps have begun.
  [[nodiscard]] std::uint64_t hold();
  void pause(std::uint64_t steps, const Wait& wait);
  /// The weights are no longer whole, so only `resume` can open the gate again.
  void shut() { gate_->set_version(std::nullopt); }
  /// Not while asleep: they went when it fell asleep, and their memory may be unmapped.
  void drop_caches() const;
  /// Returns how long generation was held up.
  Seconds resume(Version version);

  /// Goes back to generating, unless the gate is shut or the engine is asleep.
  void back_out();
  /// These two take effect with the next `back_out` or `resume`.
  void set_asleep(bool asleep) { asleep_ = asleep; }
  void lose_weights();
  void close() { gate_->close(); }

  [[nodiscard]] Gate gate() const { return Gate(gate_); }

 private:
  std::function<void()> target_ready_;
  std::function<void()> pause_;
  std::function<void()> invalidate_caches_;
  std::function<void(Version)> resume_;
  int rank_;
  std::shared_ptr<Gate::State> gate_;
  bool paused_ = false;  // the resume hook is owed
  bool asleep_ = false;
  bool weights_lost_ = false;
  Clock::time_point held_since_;
};

}  // namespace weightcast::update
