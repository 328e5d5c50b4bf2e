// One update or check, as one rank lives it. An update goes:
//
//   announce -> pause -> per bucket: restore, copy, post-process -> drop caches -> vote -> resume
#pragma once

#include <optional>
#include <stop_token>

#include "update/job.hpp"

namespace weightcast::update {

/// A trainer rank brings a request. Any other waits to be told, and gets nothing if `stop` is
/// requested first or the trainer has left.
std::optional<Report> take_part(Job& job, const std::optional<protocol::Request>& request,
                                const std::stop_token& stop = {});

}  // namespace weightcast::update
