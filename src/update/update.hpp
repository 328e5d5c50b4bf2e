// One update or check, as one rank lives it. `protocol/phase.hpp` lists the steps.
#pragma once

#include <exception>
#include <functional>
#include <memory>
#include <optional>
#include <stop_token>

#include "update/job.hpp"

namespace weightcast::update {

/// What an update that runs on another thread has to do on the trainer's own.
struct HeadStart {
  std::exception_ptr failure;            ///< of a hook; every rank is yet to hear of it
  std::shared_ptr<device::Event> ready;  ///< the shards hold the version
};
[[nodiscard]] HeadStart take_head_start(Job& job, Version version);

/// A trainer rank's call.
struct Call {
  protocol::Request request;
  std::function<void()> errand = {};
  std::optional<HeadStart> head_start = std::nullopt;
  /// Runs if this rank is done with its shards before the update ends, perhaps twice.
  std::function<void()> free_source = [] {};
};

Report lead(Job& job, Call call);

/// Any other rank waits to be told, and gets nothing if `stop` is requested first or no update can
/// come.
std::optional<Report> follow(Job& job, const std::stop_token& stop);

}  // namespace weightcast::update
