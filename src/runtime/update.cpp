#include "runtime/update.hpp"

#include <algorithm>
#include <utility>

#include "base/log.hpp"
#include "base/text.hpp"
#include "runtime/background.hpp"
#include "runtime/meeting/admission.hpp"
#include "runtime/pipeline/readiness.hpp"
#include "runtime/pipeline/transfer.hpp"
#include "runtime/reports/report.hpp"
#include "runtime/verifier.hpp"

namespace weightcast::runtime {
namespace {

using commit::Answer;
using commit::Order;
using commit::Outcome;
using commit::Phase;
using commit::RecoveryAction;
using commit::Request;

class Update {
 public:
  /// `call` is null on a rank that does not train.
  Update(Job& job, Call* call)
      : job_(job),
        mode_(job.options().mode),
        call_(call),
        progress_(std::in_place, *job.participant, *job.channel, InterruptCheck(job.on_wait())) {}

  std::optional<Report> take_part(const std::stop_token& stop) {
    std::optional<Outcome> outcome = await_outcome(stop);
    if (outcome) {
      wind_up(*outcome);
    }
    progress_.reset();
    if (job_.engine && job_.participant->orphaned() && !job_.lacks_trainer()) {
      job_.engine->close();
    }
    return outcome ? std::optional(conclude(*outcome)) : std::nullopt;
  }

 private:
  [[nodiscard]] ProgressThread& progress() { return progress_.value(); }
  [[nodiscard]] bool is(Request::Kind kind) const { return request_.kind == kind; }

  /// Follows orders until there is an outcome that does not start over.
  std::optional<Outcome> await_outcome(const std::stop_token& stop) {
    // Once an update has begun, only its outcome ends it.
    for (auto next = progress().next(stop); next; next = progress().next()) {
      auto* outcome = std::get_if<Outcome>(&*next);
      if (outcome == nullptr) {
        obey(std::get<Order>(*next));
      } else if (!outcome->starts_over) {
        return std::move(*outcome);
      } else {
        start_over(*outcome);
      }
    }
    return std::nullopt;
  }

  void obey(const Order& order) {
    Answer answer{.stamp = order.stamp, .phase = order.phase};
    const Clock::time_point start = Clock::now() - progress().time_starved();
    progress().note_progress();
    try {
      const Timeline::Scope span(timeline_, doing(order.phase));
      carry_out(order, answer);
    } catch (const Interrupted&) {
      return;
    } catch (const std::exception&) {
      answer.fault = commit::current_fault(job_.rank, doing(order.phase));
      if (job_.source && is(Request::Kind::check)) {
        job_.source->drain();  // the others cannot answer until it has
      }
    }
    answer.busy_seconds = Seconds(Clock::now() - progress().time_starved() - start).count();
    answer.spans = timeline_.take();
    progress().answer(std::move(answer));
  }

  void start_over(Outcome& outcome) {
    const std::string reason = outcome.fault.value_or(commit::Fault()).message;
    if (job_.rank == job_.participant->rules().coordinator) {
      log::warn(text("starting over, because ", reason));
    }
    wind_up(outcome);
    if (outcome.fault && outcome.fault->message != reason) {
      log::warn(outcome.fault->message);
    }
  }

  /// Leaves the rank in the state that the outcome calls for. A hook that fails adds to its fault.
  void wind_up(Outcome& outcome) {
    progress().set_down();
    if (wire_lock_ && outcome.strands_transfers) {
      progress().abort(job_.wire);
    }
    leases_.reset();
    if (call_ != nullptr) {
      call_->wind_up(outcome);
    }
    if (outcome.fault && job_.engine) {
      try {
        settle_engine(recovery_of(outcome, mode_, resumed_), outcome.fault->message);
      } catch (const HookError& error) {
        outcome.fault->message += text("\nThen ", error.what());
      }
    }
  }

  void settle_engine(RecoveryAction recovery, const std::string& reason) {
    if (recovery == RecoveryAction::retire) {
      const std::unique_lock lock =
          awake_ ? std::move(awake_) : job_.sleep_controller->lock_state();
      job_.target->abandon();
      job_.engine->retire(reason);
    } else if (awake_ && !resumed_) {
      if (recovery == RecoveryAction::stay_shut) {
        shut();
      } else if (!is_shut_) {
        held_since_.reset();
      }
      job_.target->abandon();
      job_.engine->back_out();
    }
  }

  Report conclude(const Outcome& outcome) {
    if (job_.trace && !request_.is_among_trainers()) {
      job_.trace->add(request_, outcome, job_.epoch->team);
    }
    if (outcome.fault) {
      raise(*outcome.fault);
    }
    if (is(Request::Kind::update)) {
      return report_of(outcome.stats, request_.version, schedule_->buckets);
    }
    return {.version = job_.engine ? job_.engine->gate().version().value_or(0) : 0,
            .seconds = outcome.stats.seconds,
            .engines = outcome.stats.engines,
            .changed = false,
            .is_check = true};
  }

  void carry_out(const Order& order, Answer& answer) {
    switch (order.phase) {
      case Phase::prepare:
        prepare(order, answer);
        break;
      case Phase::read:
        read_ahead(answer);
        break;
      case Phase::invite:
        answer.payload = job_.epoch->local_peers.address();
        if (job_.rank == job_.participant->rules().coordinator) {
          answer.unique_id = job_.epoch->connector->make_unique_id();
        }
        break;
      case Phase::connect:
        reconnect(job_, *schedule_, order, progress());
        break;
      case Phase::hold:
        answer.steps = hold(order.stamp.attempt);
        break;
      case Phase::pause:
        pause(order.steps);
        break;
      case Phase::handshake:
        shake_hands(job_, *schedule_, progress());
        break;
      case Phase::transfer:
        move_weights(order, answer);
        break;
      case Phase::resume:
        resume(order.stamp.attempt);
        answer.stats = transferred_.stats;
        break;
      case Phase::compare:
        compare(order.digests);
        break;
    }
  }

  /// All that can be refused is refused here, while the engines still generate.
  void prepare(const Order& order, Answer& answer) {
    request_ = order.request;
    if (request_.traced) {
      timeline_.switch_on();
    }
    if (call_ != nullptr) {
      call_->prepare(request_, progress());
    }
    if (order.charter) {
      adopt(*order.charter);
    }
    if (is(Request::Kind::errand)) {
      return;
    }
    if (is(Request::Kind::validation)) {
      plan_and_scan(answer);
      return;
    }
    if (job_.sleep_controller) {
      if (!awake_) {
        awake_ = job_.sleep_controller->lock_awake();
      }
      job_.engine->check_ready();
      if (is_background_thread()) {
        await_stream();  // it may still be loading the weights, which the side stream will read
      }
    }
    const std::shared_ptr<void> stream = choose_stream();
    if (is(Request::Kind::check)) {
      answer.payload = encode(digest_rank(job_, verify_plan_.emplace(job_.roster()), progress()));
      return;
    }
    if (!wire_lock_) {
      wire_lock_ = std::unique_lock(job_.wire_mutex);
    }
    answer.disconnected = !job_.wire.connection;
    plan_and_scan(answer);
    answer.has_new_links = !std::ranges::includes(job_.wire.links, schedule_->links);
    if (job_.source && !job_.source->streams()) {
      for (const plan::BucketOp& op : schedule_->ops) {
        job_.source->find(op.packs);
      }
    }
    writes_ = schedule_->writes;
    if (job_.target) {
      job_.target->check(writes_);
      answer.bases = job_.target->bases(writes_);
    }
    reserve_buffers(job_, *schedule_);
    if (job_.options().delta) {
      answer.delta = offer_deltas();
    }
    if (job_.target) {
      job_.target->stage(writes_);
    }
  }

  void plan_and_scan(Answer& answer) {
    schedule_ = &job_.epoch->schedule(request_.subset);
    answer.plan = schedule_->plan_digest;
    answer.has_streams = !schedule_->stream_ends.empty();
    if (call_ != nullptr) {
      const Timeline::Scope span(timeline_, "scan");
      snapshot_ = &call_->take_snapshot(*schedule_, progress());
      if (schedule_->stream_ends.empty()) {
        answer.comparisons = snapshot_->comparisons(job_.roster());
      }
    }
  }

  void read_ahead(Answer& answer) {
    if (call_ == nullptr) {
      return;
    }
    call_->read_ahead(*schedule_, progress());
    if (schedule_->stream_ends.size() == 1) {
      answer.comparisons = snapshot_->comparisons(job_.roster());
    }
  }

  commit::DeltaOffer offer_deltas() {
    const Timeline::Scope span(timeline_, "compare");
    HostScratch scratch(job_.scratch_memory, *job_.device, for_events(progress().waiter()));
    if (job_.gpu()) {
      scratch.reserve(*schedule_);  // now, while running out shuts no gate
    }
    commit::DeltaOffer offer = job_.epoch->deltas.offer(
        *schedule_, request_.subset, job_.source.get(), !job_.target || job_.target->is_whole(),
        scratch, progress_of(progress()));
    if (offer.base && job_.target) {
      job_.target->keep_bases(writes_);
    }
    return offer;
  }

  void adopt(const commit::Charter& charter) {
    if (job_.epoch && job_.epoch->team.epoch == charter.team.epoch) {
      return;
    }
    const auto lock =
        wire_lock_ ? std::unique_lock<CheckedMutex>() : std::unique_lock(job_.wire_mutex);
    progress().abort(job_.wire);
    job_.wire = {};
    verify_plan_.reset();
    job_.directory.follow(charter);
    job_.epoch =
        std::make_unique<EpochState>(charter.team, job_.directory, job_.world, job_.options());
    progress().note_progress();
  }

  std::uint64_t hold(commit::Attempt attempt) {
    job_.epoch->local_peers.forget_rings();
    if (mode_ == Mode::in_place) {
      const std::shared_ptr<void> stream = choose_stream();
      leases_ = open_leases(job_, *schedule_, attempt);  // now, while a failure can still be a no
    }
    held_since_ = held_since_.value_or(Clock::now());
    return job_.engine ? job_.engine->hold() : 0;
  }

  void pause(std::uint64_t steps) {
    if (job_.engine) {
      job_.engine->pause(steps, progress().waiter());
      if (mode_ == Mode::staged) {
        job_.engine->drop_caches();  // now, while a failure can still be a no
      }
      await_stream();  // it may hold steps that read the weights, or collectives
    }
  }

  void move_weights(const Order& order, Answer& answer) {
    const std::shared_ptr<void> stream = choose_stream();
    if (mode_ == Mode::in_place) {
      shut();
    } else {
      leases_ = open_leases(job_, *schedule_, order.stamp.attempt);
    }
    transferred_ = transfer(job_, *schedule_, writes_, order.lengths, snapshot_, *leases_,
                            progress(), timeline_);
    leases_.reset();  // a vote says that no lender's ring is mapped here
    answer.checksums = transferred_.checksums;
    if (call_ == nullptr) {
      return;
    }
    call_->confirm(transferred_.packed.value_or(0) - transferred_.quantised, progress());
    if (schedule_->stream_ends.size() > 1) {
      answer.comparisons = snapshot_->comparisons(job_.roster());
    } else if (!order.may_start_over) {
      call_->free_source();
    }
  }

  void resume(commit::Attempt attempt) {
    if (call_ != nullptr) {
      call_->free_source();
    }
    job_.epoch->local_peers.forget_rings();
    job_.epoch->deltas.commit(attempt);
    commit::RankStats& stats = transferred_.stats;
    const std::pair sent(request_.subset, transferred_.packed.value_or(0));
    stats.changed = std::exchange(job_.last_sent, sent) != sent && transferred_.packed;
    if (!job_.engine) {
      return;
    }
    if (mode_ == Mode::staged) {
      shut();
      const std::shared_ptr<void> stream = choose_stream();
      job_.target->install(writes_);
      // The version is committed, so neither the courier's news nor `on_wait` may end this.
      const Wait wait = wait_alone(job_.rank, job_.options().timeout,
                                   "for its GPU to copy the new version; look for a stuck kernel");
      for_events(wait)(*job_.device->record());
    }
    resumed_ = true;
    job_.target->commit(request_.version);
    job_.engine->resume(request_.version);
    stats.pause_seconds = Seconds(Clock::now() - held_since_.value_or(Clock::now())).count();
  }

  void compare(const std::map<int, Bytes>& digests) const {
    std::vector<plan::RankDigests> all_digests(job_.roster().size());
    for (const auto& [rank, bytes] : digests) {
      all_digests.at(rank) = decode<plan::RankDigests>(bytes);
    }
    if (!digests.empty()) {
      verify_plan_.value().compare(all_digests);
    }
  }

  void shut() {
    if (job_.engine) {
      job_.engine->shut();
      job_.target->invalidate(writes_, request_.version);
      is_shut_ = true;
    }
  }

  /// The hooks that stop and restart an engine stay on the thread's own stream, which the engine
  /// probably shares. Copies, digests and layouts run while the result of this is held.
  [[nodiscard]] std::shared_ptr<void> choose_stream() const {
    return is_background_thread() ? job_.device->use_side_stream() : nullptr;
  }

  void await_stream() { for_events(progress().waiter())(*job_.device->record()); }

  Job& job_;
  Mode mode_;
  Call* call_;
  Request request_;
  Timeline timeline_;
  // Both from `prepare`; the first on a rank with an engine.
  std::unique_lock<CheckedMutex> awake_;
  std::unique_lock<CheckedMutex> wire_lock_;

  // These outlast a start-over.
  std::optional<Clock::time_point> held_since_;
  bool is_shut_ = false;

  std::optional<plan::VerifyPlan> verify_plan_;
  const plan::RankSchedule* schedule_ = nullptr;
  sender::Snapshot* snapshot_ = nullptr;  // the call's
  std::vector<plan::Write> writes_;
  std::unique_ptr<SlotLeases> leases_;
  Transferred transferred_;
  bool resumed_ = false;

  std::optional<ProgressThread> progress_;  // last, so that it stops first
};

}  // namespace

Report lead(Job& job, Call& call) {
  if (call.request().kind == Request::Kind::update && !call.request().subset) {
    admit_waiting_engines(job);
  }
  job.participant->begin(call.request(), Clock::now());
  return Update(job, &call).take_part({}).value_or(Report());
}

std::optional<Report> follow(Job& job, const std::stop_token& stop) {
  std::optional<Report> report;
  do {
    if ((job.lacks_trainer() && !job.meet_next_trainer(stop)) || !job.participant) {
      break;
    }
    report = Update(job, nullptr).take_part(stop);
  } while (!report && job.lacks_trainer());
  return report;
}

}  // namespace weightcast::runtime
