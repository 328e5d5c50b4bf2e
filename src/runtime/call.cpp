#include "runtime/call.hpp"

#include <utility>

#include "base/text.hpp"
#include "binding/user_code.hpp"
#include "runtime/pipeline/waves.hpp"

namespace weightcast::runtime {

using commit::CallKind;
using commit::Request;

Call::Call(Job& job, Request request, std::function<void()> work)
    : job_(job), request_(std::move(request)), work_(std::move(work)) {}

void Call::take_head_start(std::function<void()> free_source) {
  free_source_ = std::move(free_source);
  overlaps_trainer_ = true;
  await_source();
  defer_failure([&] { begin_source(); });
  if (!failure_) {
    defer_failure([&] { begin_snapshot(); });
  }
}

/// The trainer's hooks may run collectives, so they run once, whatever else is wrong on this rank.
void Call::prepare(const Request& announced, ProgressThread& progress) {
  is_check_ = announced.kind == CallKind::check;
  await_source();
  if (!announced.is_among_trainers()) {
    defer_failure([&] { begin_source(); });
  }
  if (failure_) {
    std::rethrow_exception(failure_);
  }
  check_agreement(announced);
  if (request_.kind == CallKind::together) {
    run_user_code(job_.rank(), work_, "the work of together()");
  }
  if (request_.is_among_trainers()) {
    return;
  }
  // The stream may still be writing host tensors, or hold collectives that ours must follow.
  for_events(progress.waiter())(*source_written_);
}

sender::Snapshot& Call::take_snapshot(const plan::RankSchedule& schedule,
                                      ProgressThread& progress) {
  if (snapshot_) {
    // Only the timeout can end this wait. A start-over must not, since the snapshot of
    // `take_head_start` cannot be taken again.
    snapshot_->settle(await_own_gpu());
    if (snapshot_->is_of(schedule.probes)) {
      return *snapshot_;
    }
  }
  if (has_read_ahead_) {
    forget_source();  // it kept the items that another plan sends
    begin_source();
  }
  auto fresh = std::make_unique<sender::Snapshot>(schedule.probes, *job_.sender()->scanner,
                                                  job_.sender()->source, job_.rank());
  if (!job_.sender()->source.streams()) {
    const device::Await await = for_events(progress.waiter());
    fresh->launch(sender::Source::kAll, progress_of(progress));
    fresh->settle(await);
    if (snapshot_ && overlaps_trainer_) {
      // The plan has changed, and the new snapshot must be of the weights that the call was given.
      snapshot_->confirm_unchanged(/*only_quantised=*/false, await, progress_of(progress));
    }
  }
  snapshot_ = std::move(fresh);
  return *snapshot_;
}

void Call::read_ahead(const plan::RankSchedule& schedule, ProgressThread& progress) {
  if (job_.sender()->source.streams() && !std::exchange(has_read_ahead_, true)) {
    read_wave(job_, schedule, 1, *snapshot_, progress);
  }
}

void Call::confirm(std::uint64_t packed, ProgressThread& progress) {
  const device::Await await = for_events(progress.waiter());
  snapshot_->confirm_packed(packed, await, progress_of(progress));
  if (overlaps_trainer_) {
    snapshot_->confirm_unchanged(/*only_quantised=*/true, await, progress_of(progress));
  }
}

void Call::wind_up(const commit::Outcome& outcome) {
  if (outcome.then == commit::Outcome::Then::start_over && !job_.sender()->source.streams()) {
    job_.sender()->source.drop_computed();
    return;
  }
  if (others_read_on(outcome)) {
    job_.sender()->source.drain();
  }
  forget_source();
}

void Call::forget_source() {
  if (std::exchange(has_begun_, false)) {
    job_.sender()->source.forget();
  }
  has_read_ahead_ = false;
  source_written_.reset();
  snapshot_.reset();
}

void Call::defer_failure(const std::function<void()>& step) {
  try {
    step();
  } catch (const std::exception&) {
    failure_ = failure_ ? failure_ : std::current_exception();
  }
}

void Call::await_source() {
  if (request_.kind == CallKind::update && !std::exchange(has_awaited_, true)) {
    defer_failure([&] { job_.sender()->source.await(request_.version); });
  }
}

void Call::begin_source() {
  if (!std::exchange(has_begun_, true)) {
    job_.sender()->source.begin();
    source_written_ = job_.device().record();
  }
}

/// A GPU reads its shards in the order of the trainer's stream, so this waits for that stream only
/// if some shards are on the host.
void Call::begin_snapshot() {
  EpochState& epoch = job_.epoch();
  const bool may_omit = !request_.subset && epoch.delivered;
  const sender::Probes probes =
      epoch.schedule(may_omit ? epoch.omission.value().sent : request_.subset).probes;
  bool has_host_shards = false;
  for (const plan::Probe& probe : *probes) {
    job_.sender()->source.find({&probe.copy, 1});
    has_host_shards |= job_.sender()->source.device(probe.copy.entry).is_cpu();
  }
  if (has_host_shards) {
    await_own_gpu()(*source_written_);
  }
  snapshot_ = std::make_unique<sender::Snapshot>(probes, *job_.sender()->scanner,
                                                 job_.sender()->source, job_.rank());
  snapshot_->launch(sender::Source::kAll, [] {});
}

device::Await Call::await_own_gpu() const {
  return for_events(
      wait_with_timeout(job_.rank(), job_.options().timeout,
                        "for its GPU to write and scan the shards; look for a stuck kernel"));
}

void Call::check_agreement(const Request& announced) const {
  const auto describe = [](const Request& request) -> std::string {
    switch (request.kind) {
      case CallKind::update:
        return text(request.is_catch_up ? " catches engines up to version " : " sends version ",
                    request.version, request.resumes_servers ? "" : " without resuming");
      case CallKind::check:
        return " calls check()";
      case CallKind::resume_servers:
        return " resumes the servers";
      default:
        return " calls together()";
    }
  };
  if (request_ != announced) {
    const int coordinator = job_.progress().with_protocol(
        [](commit::RankProtocol& it) { return it.participant().rules().coordinator; });
    throw PlanError(text("rank ", coordinator, describe(announced), " but rank ", job_.rank(),
                         describe(request_),
                         request_.subset == announced.subset ? "" : " of other tensors",
                         "; make the same calls on every trainer rank"));
  }
}

/// Whether the other trainer ranks may have begun their streams, and can all finish them.
bool Call::others_read_on(const commit::Outcome& outcome) const {
  const bool trainer_is_lost = outcome.fault && outcome.fault->kind >= Fault::Kind::lost &&
                               job_.has_epoch() && job_.epoch().view.trains(outcome.fault->rank);
  return !trainer_is_lost &&
         (is_check_ || has_begun(outcome.reached, commit::Phase::read, job_.options().mode));
}

}  // namespace weightcast::runtime
