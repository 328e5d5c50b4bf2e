// Stops and restarts generation on this rank, through the gate and through the engine's own hooks.
#pragma once

#include <functional>
#include <memory>
#include <string>

#include "device/wait.hpp"
#include "receiver/gate_state.hpp"
#include "weightcast/broadcaster.hpp"

namespace weightcast::receiver {

/// An update calls these methods in order, or ends early with `back_out`. A sleep calls `hold`,
/// `pause` and `back_out`.
class Engine {
 public:
  /// `rank` must outlive the engine, and changes when the trainer restarts.
  Engine(const Rollout& rollout, const int& rank, std::shared_ptr<device::Device> device);
  Engine(const Engine&) = delete;
  Engine& operator=(const Engine&) = delete;
  ~Engine() { close(); }

  void check_ready() const;
  /// Returns how many steps have begun.
  [[nodiscard]] std::uint64_t hold() { return gate_->hold(); }
  void pause(std::uint64_t steps, const Wait& wait);
  /// The weights are no longer whole, so only `resume` can open the gate again.
  void invalidate() { gate_->set_version(std::nullopt); }
  /// Does nothing while the engine sleeps. The caches were dropped when it fell asleep, and their
  /// memory may be unmapped.
  void drop_caches() const;
  void finish() const;
  void resume(Version version);

  /// Goes back to generating, unless the gate is closed or the engine is asleep.
  void back_out();
  /// These two take effect with the next `back_out` or `resume`.
  void set_asleep(bool asleep) { asleep_ = asleep; }
  void lose_weights();
  void close() {
    gate_->close("this rank has no version that it may serve, and will receive no more updates");
  }
  /// Stops the engine for good. It waits for no step, because the engine's other ranks may be dead.
  void retire(std::string reason);

  /// Any thread may call these two. They close the gate at once, and leave the hooks for later.
  void set_isolated(bool is_isolated) { gate_->set_isolated(is_isolated); }
  void evict(std::string reason);
  /// Runs the `pause` hook if the rank is isolated, and otherwise the `resume` hook if it is
  /// paused.
  void follow_isolation() { gate_->is_isolated() ? run_pause_hook() : back_out(); }

  [[nodiscard]] Gate gate() const { return Gate(gate_); }

 private:
  void run_pause_hook();

  std::function<void()> target_ready_;
  std::function<void()> pause_;
  std::function<void()> invalidate_caches_;
  std::function<void()> finish_;
  std::function<void(Version)> resume_;
  const int& rank_;
  std::shared_ptr<Gate::State> gate_;
  bool paused_ = false;  // the resume hook has yet to run
  bool asleep_ = false;
  bool weights_lost_ = false;
};

}  // namespace weightcast::receiver
