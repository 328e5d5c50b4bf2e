// What a generation step passes to read the weights.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>

#include "weightcast/options.hpp"

namespace weightcast {

/// Open only while every parameter is whole and of a committed version. Any number of threads may
/// be inside. Copies share one gate, and may outlive its Broadcaster.
///
/// The ranks of an engine pause at the same step. For that, each enters once per step and waits
/// for work outside the gate. A thread that is inside must not enter again.
class Gate {
 public:
  /// For the library. A program gets its gate from `Broadcaster::gate()`.
  class State;
  explicit Gate(std::shared_ptr<State> state);

  /// No weight changes while a step lives, nor until the GPU work ends that was on the current
  /// stream when it was destroyed.
  class Step {
   public:
    Step(Step&&) noexcept = default;
    Step& operator=(Step&&) = delete;
    ~Step();

    [[nodiscard]] Version version() const { return version_; }

   private:
    friend class Gate;
    Step(std::shared_ptr<State> state, Version version);

    std::shared_ptr<State> state_;
    Version version_;
  };

  /// Waits while the gate is shut: before the first update, during one, and after a failed one.
  /// Throws ClosedError if it is shut and no update can come, and AsleepError after `sleep()`.
  [[nodiscard]] Step enter() const;
  /// Likewise, but gives up after `timeout`.
  [[nodiscard]] std::optional<Step> try_enter(Seconds timeout = Seconds(0)) const;

  /// The last committed version, or nothing while the weights are not whole.
  [[nodiscard]] std::optional<Version> version() const;
  /// How often the weights have been given up, as each update does just before it overwrites them.
  /// If a failed update has left this as it was, it wrote nothing on this rank. Nor did it on any
  /// other, unless `min_engines` let it go on without this one.
  [[nodiscard]] std::uint64_t invalidations() const;

 private:
  std::shared_ptr<State> state_;
};

}  // namespace weightcast
