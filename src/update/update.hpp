// One update or check, as one rank lives it. An update goes:
//
//   announce -> pause -> per bucket: restore, copy, post-process -> drop caches -> vote -> resume
#pragma once

#include <functional>
#include <optional>
#include <stop_token>

#include "update/job.hpp"

namespace weightcast::update {

/// A trainer rank brings a request, and for an errand its work.
Report lead(Job& job, const protocol::Request& request, const std::function<void()>& errand = {});

/// Any other rank waits to be told, and gets nothing if `stop` is requested first or the trainer
/// has left.
std::optional<Report> follow(Job& job, const std::stop_token& stop);

}  // namespace weightcast::update
