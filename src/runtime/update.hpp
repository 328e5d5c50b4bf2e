// One attempt, as one rank takes part in it. `commit/phase.hpp` lists the phases.
#pragma once

#include <optional>
#include <stop_token>

#include "runtime/call.hpp"
#include "runtime/job.hpp"

namespace weightcast::runtime {

/// The initial ranks plan and connect. In an elastic World, the loss of an engine meanwhile is left
/// for the first update to deal with.
void set_up(Job& job, const std::function<void()>& on_wait, bool is_elastic);

/// Runs a trainer rank's call. `on_ticket` is given the attempt's number.
Report send(Job& job, Call& call, const std::function<void(Ticket)>& on_ticket);

/// On a rank that does not train, takes part in the first attempt whose number is above `after`.
/// Returns nothing if `stop` is requested first, or no update can come.
std::optional<Report> receive(Job& job, const std::stop_token& stop, Ticket after = 0);

}  // namespace weightcast::runtime
