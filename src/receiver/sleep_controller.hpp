// Releases an engine's memory between rollouts (sleep), and gets it back (wake up).
//
// Residency is tracked for each tag, separately from validity. No layout runs here: the runtime
// form changes only inside an update, so no order of calls can apply a layout twice or not at all.
#pragma once

#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "base/checked_mutex.hpp"
#include "receiver/engine.hpp"
#include "receiver/offload_store.hpp"
#include "receiver/target.hpp"
#include "sender/source.hpp"

namespace weightcast::receiver {

class SleepController {
 public:
  /// The parts of the rank that the controller uses. All of them outlive it.
  struct Rank {
    const int& number;
    std::optional<int> gpu;
    Seconds timeout;
    device::Device& device;
    Target& target;
    CheckedMutex& buffers_mutex;  ///< also guards the target's shadow copies
    Engine& engine;
    const sender::Source* source;
    std::function<void()> on_wait;
  };

  SleepController(Rank rank, Memory memory);

  void sleep(int level);
  void wake_up(const std::vector<std::string>& tags);

  /// Blocks `sleep` and `wake_up`, and guards the engine and the target.
  [[nodiscard]] std::unique_lock<CheckedMutex> lock_state() { return std::unique_lock(mutex_); }
  /// Like `lock_state`, but throws AsleepError unless the weights are resident.
  [[nodiscard]] std::unique_lock<CheckedMutex> lock_awake();

 private:
  struct Tag {
    std::string name;
    bool asleep = false;
    bool released = false;  // true until its memory is mapped again, even if not yet refilled
    Ranges pages = {};      // that were released
  };

  void put_away(int level);
  /// The tensors of the parameters that have a frozen part, or of those that have none.
  [[nodiscard]] Tensors weights(bool frozen) const;
  void check_can_release(const Tensors& tensors) const;
  void release(Tag& tag, Ranges pages) const;
  void regain(Tag& tag) const;
  /// Runs `change`, then updates the gate and the hooks to match the tags, even if it threw.
  void settle_after(const std::function<void()>& change);
  /// Waits, for at most the timeout, for GPU work that uses the memory.
  void await_stream() const;
  [[nodiscard]] Wait waiter() const;

  Rank rank_;
  Memory memory_;
  CheckedMutex mutex_{"sleep() and wake_up() cannot be called from a rollout's hook or a layout"};
  Tag weights_{"weights"};
  Tag kv_cache_{"kv_cache"};
  std::optional<OffloadStore> kept_;      // frozen weights and buffers, which no update sends
  std::optional<OffloadStore> contents_;  // the other weights, at level 1
};

}  // namespace weightcast::receiver
