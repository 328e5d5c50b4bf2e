// The update's side of the gate.
#pragma once

#include <condition_variable>
#include <cstdint>
#include <exception>
#include <list>
#include <memory>
#include <mutex>
#include <optional>
#include <string>

#include "base/backoff.hpp"
#include "device/device.hpp"
#include "weightcast/gate.hpp"

namespace weightcast {

class Gate::State {
 public:
  State(std::shared_ptr<device::Device> device, std::optional<Version> version)
      : device_(std::move(device)), version_(version) {}

  /// Returns the version, or nothing at the deadline.
  std::optional<Version> enter(std::optional<Clock::time_point> deadline);
  void leave() noexcept;
  [[nodiscard]] std::optional<Version> version() const;
  [[nodiscard]] std::uint64_t invalidations() const;

  /// Admits no further step, and returns how many have entered so far.
  std::uint64_t hold();
  /// Admits steps until that many have entered.
  void run_on_to(std::uint64_t steps);
  /// Whether those steps are over, GPU work included.
  [[nodiscard]] bool drained();
  /// Ends the hold. With no version the gate stays closed.
  void release();

  void set_version(std::optional<Version> version);
  /// While the rank is isolated, the gate behaves as if it had no version.
  void set_isolated(bool is_isolated);
  [[nodiscard]] bool is_isolated() const;
  /// Makes entering throw an AsleepError with this message, except during a hold. An empty message
  /// lifts the refusal.
  void set_refusal(std::string refusal);
  /// Says that no update will come. Unless the gate serves a version, entering then throws a
  /// ClosedError with the first reason given.
  void close(std::string reason);

 private:
  [[nodiscard]] std::optional<Version> served() const {
    return is_isolated_ ? std::nullopt : version_;
  }
  void forget_finished_work();

  const std::shared_ptr<device::Device> device_;
  mutable std::mutex mutex_;
  std::condition_variable changed_;
  std::optional<Version> version_;
  bool is_isolated_ = false;
  std::optional<std::uint64_t> limit_;  // during a hold, the most that `entered_` may reach
  std::uint64_t invalidations_ = 0;
  std::uint64_t entered_ = 0;
  int inside_ = 0;
  std::optional<std::string> closed_;
  std::string refusal_;
  // The GPU work that steps left on their streams. Unlike a vector, a list stays intact if querying
  // an event throws during `erase_if`.
  std::list<std::unique_ptr<device::Event>> work_;
  std::exception_ptr lost_track_;  // an error in tracking that work, for the next pause to throw
};

}  // namespace weightcast
