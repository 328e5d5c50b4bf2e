#include "weightcast/gate.hpp"

#include <algorithm>
#include <cmath>
#include <utility>

#include "receiver/gate_state.hpp"
#include "weightcast/error.hpp"

namespace weightcast {

Gate::Gate(std::shared_ptr<State> state) : state_(std::move(state)) {}

Gate::Step Gate::enter() const { return {state_, state_->enter(std::nullopt).value_or(0)}; }

std::optional<Gate::Step> Gate::try_enter(Seconds timeout) const {
  if (std::isnan(timeout.count())) {
    throw UsageError("the timeout of try_enter() is NaN; give a number of seconds");
  }
  constexpr Seconds kCentury = std::chrono::years(100);  // the clock cannot count much further
  const auto version = state_->enter(deadline_in(std::clamp(timeout, Seconds(0), kCentury)));
  return version ? std::optional(Step(state_, *version)) : std::nullopt;
}

std::optional<Version> Gate::version() const { return state_->version(); }

std::uint64_t Gate::invalidations() const { return state_->invalidations(); }

Gate::Step::Step(std::shared_ptr<State> state, Version version)
    : state_(std::move(state)), version_(version) {}

Gate::Step::~Step() {
  if (state_) {
    state_->leave();
  }
}

std::optional<Version> Gate::State::enter(std::optional<Clock::time_point> deadline) {
  std::unique_lock lock(mutex_);
  const auto is_decided = [&] {
    if (!refusal_.empty()) {
      return !limit_;
    }
    return served() ? !limit_ || entered_ < *limit_ : closed_.has_value();
  };
  if (!deadline) {
    changed_.wait(lock, is_decided);
  } else if (!changed_.wait_until(lock, *deadline, is_decided)) {
    return std::nullopt;
  }
  if (!refusal_.empty()) {
    throw AsleepError(refusal_);
  }
  if (!served()) {
    throw ClosedError(closed_.value_or(""));
  }
  ++entered_;
  ++inside_;
  return version_;
}

void Gate::State::leave() noexcept {
  const std::scoped_lock lock(mutex_);
  try {
    work_.push_back(device_->record());
    forget_finished_work();
  } catch (...) {
    lost_track_ = std::current_exception();
  }
  --inside_;
}

std::optional<Version> Gate::State::version() const {
  const std::scoped_lock lock(mutex_);
  return served();
}

std::uint64_t Gate::State::invalidations() const {
  const std::scoped_lock lock(mutex_);
  return invalidations_;
}

std::uint64_t Gate::State::hold() {
  const std::scoped_lock lock(mutex_);
  limit_ = entered_;
  return entered_;
}

void Gate::State::run_on_to(std::uint64_t steps) {
  const std::scoped_lock lock(mutex_);
  limit_ = steps;
  if (!served() || !refusal_.empty()) {
    entered_ = steps;  // a closed gate runs no steps, so it adopts the other ranks' count
  }
  changed_.notify_all();
}

bool Gate::State::drained() {
  const std::scoped_lock lock(mutex_);
  if (lost_track_) {
    std::rethrow_exception(std::exchange(lost_track_, nullptr));
  }
  forget_finished_work();
  return limit_ == entered_ && inside_ == 0 && work_.empty();
}

void Gate::State::release() {
  const std::scoped_lock lock(mutex_);
  limit_.reset();
  changed_.notify_all();
}

void Gate::State::set_version(std::optional<Version> version) {
  const std::scoped_lock lock(mutex_);
  version_ = version;
  invalidations_ += version ? 0 : 1;
}

void Gate::State::set_isolated(bool is_isolated) {
  const std::scoped_lock lock(mutex_);
  is_isolated_ = is_isolated;
  changed_.notify_all();
}

bool Gate::State::is_isolated() const {
  const std::scoped_lock lock(mutex_);
  return is_isolated_;
}

void Gate::State::set_refusal(std::string refusal) {
  const std::scoped_lock lock(mutex_);
  refusal_ = std::move(refusal);
}

void Gate::State::close(std::string reason) {
  const std::scoped_lock lock(mutex_);
  closed_ = closed_.value_or(std::move(reason));
  changed_.notify_all();
}

void Gate::State::forget_finished_work() {
  std::erase_if(work_, [](const auto& event) { return event->done(); });
}

}  // namespace weightcast
