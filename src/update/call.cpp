#include "update/call.hpp"

#include <utility>

#include "base/text.hpp"
#include "update/user_code.hpp"

namespace weightcast::update {

using protocol::Request;

Call::Call(Job& job, Request request, std::function<void()> errand)
    : job_(job), request_(std::move(request)), errand_(std::move(errand)) {
  request_.traced = job.trace.has_value();
}

void Call::take_head_start(std::function<void()> free_source) {
  free_source_ = std::move(free_source);
  await_source();
  try {
    if (!failure_) {
      begin_source();
    }
  } catch (const std::exception&) {
    failure_ = std::current_exception();
  }
}

void Call::prepare(const Request& announced, Courier& courier) {
  await_source();
  if (failure_) {
    std::rethrow_exception(failure_);
  }
  check_agreement(announced);
  if (request_.kind == Request::Kind::errand) {
    run_user_code(job_.rank, errand_, "the work of together()");
    return;
  }
  begin_source();
  // The stream may still be writing host tensors, or hold collectives that ours must follow.
  for_events(courier.waiter())(*source_written_);
}

void Call::wind_up(const protocol::Outcome& outcome) {
  if (outcome.starts_over && !job_.source->streams()) {
    return;
  }
  if (others_read_on(outcome)) {
    job_.source->drain();
  }
  job_.source->forget();
  source_written_.reset();
}

/// The hook may be a collective of the trainer's, so it runs whatever else is wrong, and once.
void Call::await_source() {
  try {
    if (request_.kind == Request::Kind::update && !std::exchange(has_awaited_, true)) {
      job_.source->await(request_.version);
    }
  } catch (const HookError&) {
    failure_ = std::current_exception();
  }
}

void Call::begin_source() {
  if (!source_written_) {
    job_.source->begin();
    source_written_ = job_.device->record();
  }
}

void Call::check_agreement(const Request& announced) const {
  const auto deed = [](const Request& request) -> std::string {
    if (request.kind == Request::Kind::update) {
      return text(" sends version ", request.version);
    }
    return request.kind == Request::Kind::check ? " calls check()" : " calls together()";
  };
  const bool same_tensors = request_.subset == announced.subset;
  if (deed(request_) != deed(announced) || !same_tensors) {
    throw PlanError(text("rank ", job_.member->rules().coordinator, deed(announced), " but rank ",
                         job_.rank, deed(request_), same_tensors ? "" : " of other tensors",
                         "; make the same calls on every trainer rank"));
  }
}

/// Whether the other trainer ranks may have begun their streams, and can all finish them.
bool Call::others_read_on(const protocol::Outcome& outcome) const {
  const bool trainer_is_lost = outcome.fault &&
                               outcome.fault->kind >= protocol::Fault::Kind::lost &&
                               job_.crew->team.trains(outcome.fault->rank);
  return !trainer_is_lost &&
         (request_.kind == Request::Kind::check ||
          has_begun(outcome.reached, protocol::Phase::transfer, job_.options().mode));
}

}  // namespace weightcast::update
