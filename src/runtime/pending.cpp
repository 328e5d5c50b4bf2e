#include "runtime/pending.hpp"

#include <utility>

#include "base/log.hpp"
#include "base/text.hpp"

namespace weightcast {
namespace {

bool is_ready(const auto& future) {
  return future.wait_for(Seconds(0)) == std::future_status::ready;
}

}  // namespace

PendingUpdate::State::~State() {
  try {
    if (report.valid() && !was_asked) {
      report.get();
    }
  } catch (const std::exception& error) {
    log::warn(text("an update failed, and nobody asked for its result(): ", error.what()));
  }
}

PendingUpdate::PendingUpdate(std::unique_ptr<State> state) : state_(std::move(state)) {}
PendingUpdate::PendingUpdate(PendingUpdate&&) noexcept = default;
PendingUpdate& PendingUpdate::operator=(PendingUpdate&&) noexcept = default;
PendingUpdate::~PendingUpdate() = default;

void PendingUpdate::wait_source_free() const { state_->source_free.wait(); }

Report PendingUpdate::result() const {
  state_->was_asked = true;
  return state_->report.get();
}

bool PendingUpdate::source_free() const { return is_ready(state_->source_free); }
bool PendingUpdate::done() const { return is_ready(state_->report); }

}  // namespace weightcast
