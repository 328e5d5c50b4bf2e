#pragma once

#include <functional>
#include <utility>

#include "device/device.hpp"

namespace weightcast::update {

/// Returns once the condition holds, or throws at the deadline of whoever made it.
using Wait = std::function<void(const std::function<bool()>& condition)>;

[[nodiscard]] inline device::Await for_events(Wait wait) {
  return [wait = std::move(wait)](device::Event& event) { wait([&] { return event.done(); }); };
}

}  // namespace weightcast::update
