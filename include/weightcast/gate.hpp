// The reader's lock that a generation step holds while it uses the weights.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>

#include "weightcast/options.hpp"

namespace weightcast {

/// The gate is open only while every parameter is complete and of a committed version. Any number
/// of threads may be inside. Copies share one gate, and may outlive its Broadcaster.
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

  /// Waits while the gate is closed: before the first update, during one, and after a failed one.
  /// Throws ClosedError if no update can open it any more, and AsleepError after `sleep()`.
  [[nodiscard]] Step enter() const;
  /// Like `enter`, but gives up after `timeout`. Throws UsageError if that is NaN.
  [[nodiscard]] std::optional<Step> try_enter(Seconds timeout = Seconds(0)) const;

  /// The last committed version, or nothing while the weights are inconsistent.
  [[nodiscard]] std::optional<Version> version() const;
  /// How often the weights have been marked invalid, as each update does just before it overwrites
  /// them. If a failed update left this count unchanged, it wrote nothing on this rank, nor on any
  /// other unless `min_engines` let the update continue without this rank.
  [[nodiscard]] std::uint64_t invalidations() const;

 private:
  std::shared_ptr<State> state_;
};

}  // namespace weightcast
