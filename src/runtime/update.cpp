#include "runtime/update.hpp"

#include <utility>

#include "base/log.hpp"
#include "base/text.hpp"
#include "runtime/phase_work.hpp"
#include "runtime/reports/report.hpp"

namespace weightcast::runtime {
namespace {

using commit::CallKind;
using commit::Outcome;
using commit::RankProtocol;

/// Follows the coordinator's instructions, and leaves the work of each phase to `PhaseWork`.
class Update {
 public:
  /// `call` is null on a rank that does not train, and in the set-up.
  Update(Job& job, Call* call, const std::function<void()>& on_wait)
      : job_(job),
        progress_(job.progress()),
        engine_thread_(job.receiver() ? job.receiver()->engine_thread.get() : nullptr),
        work_(job, call),
        activity_(progress_, watching_servers(on_wait)) {}
  Update(const Update&) = delete;
  Update& operator=(const Update&) = delete;
  ~Update() {
    if (engine_thread_ != nullptr) {
      engine_thread_->set_attempt(std::nullopt);
    }
  }

  /// Returns the final outcome, once the rank has wound up.
  std::optional<Outcome> take_part(const std::stop_token& stop = {},
                                   const std::function<void(Ticket)>& on_ticket = {}) {
    const auto follow_lease = [&] { job_.receiver()->follow_isolation(); };
    // Once an attempt has begun, only its final outcome ends it.
    auto next = progress_.next(
        stop, job_.sender() || !job_.receiver() ? std::function<void()>() : follow_lease);
    for (; next; next = progress_.next()) {
      if (const auto* order = std::get_if<commit::Order>(&*next)) {
        if (on_ticket) {
          on_ticket(order->stamp.attempt);
        }
        if (engine_thread_ != nullptr) {
          engine_thread_->set_attempt(order->stamp.attempt);
        }
        obey(*order);
      } else if (auto& outcome = std::get<Outcome>(*next); outcome.is_final()) {
        work_.wind_up(outcome);
        return std::move(outcome);
      } else {
        wind_up_run(outcome);
      }
    }
    return std::nullopt;
  }

  [[nodiscard]] Report conclude(const Outcome& outcome) const {
    const commit::Request& request = work_.request();
    if (CoordinatorState* const coordinator_state = job_.coordinator_state()) {
      coordinator_state->servers.follow_view();
      if (coordinator_state->trace && !request.is_among_trainers() && job_.has_epoch()) {
        coordinator_state->trace->add(request, outcome, job_.epoch().view);
      }
    }
    if (outcome.fault) {
      throw_fault(*outcome.fault);
    }
    if (request.kind == CallKind::update) {
      return report_of(outcome.stats, request.version, work_.buckets());
    }
    return {.version = job_.receiver() ? job_.receiver()->engine.gate().version().value_or(0) : 0,
            .seconds = outcome.stats.seconds,
            .engines = outcome.stats.engines,
            .changed = false,
            .is_check = true};
  }

 private:
  [[nodiscard]] std::function<void()> watching_servers(const std::function<void()>& on_wait) const {
    CoordinatorState* const coordinator_state = job_.coordinator_state();
    if (coordinator_state == nullptr) {
      return on_wait;
    }
    return [coordinator_state, on_wait] {
      coordinator_state->servers.watch();
      if (on_wait) {
        on_wait();
      }
    };
  }

  [[nodiscard]] commit::Reply carry_out(const commit::Order& order) {
    if (engine_thread_ == nullptr ||
        (order.phase() != commit::Phase::pause && order.phase() != commit::Phase::resume)) {
      return work_.carry_out(order);
    }
    if (!engine_thread_->has_come()) {  // an order to resume is carried out whatever follows it
      progress_.await([&] { return engine_thread_->has_come(); });
    }
    commit::Reply reply;
    engine_thread_->run([&] { reply = work_.carry_out(order); });
    return reply;
  }

  void obey(const commit::Order& order) {
    commit::Answer answer{.stamp = order.stamp, .phase = order.phase()};
    const Clock::time_point start = Clock::now() - progress_.time_waited();
    progress_.note_progress();
    try {
      answer.reply = carry_out(order);
    } catch (const Interrupted&) {
      return;
    } catch (const std::exception&) {
      answer.fault = current_fault(job_.rank(), doing(order.phase()));
      if (job_.sender() && work_.request().kind == CallKind::check) {
        job_.sender()->source.drain();  // the other ranks may be waiting in its collectives
      }
    }
    answer.busy_seconds = Seconds(Clock::now() - progress_.time_waited() - start).count();
    answer.spans = work_.take_spans();
    progress_.answer(std::move(answer));
  }

  void wind_up_run(Outcome& outcome) {
    const std::string reason = outcome.fault.value_or(Fault()).message;
    if (job_.is_coordinator() && outcome.then == Outcome::Then::start_over) {
      log::warn(text("starting over, because ", reason));
    }
    work_.wind_up(outcome);
    if (outcome.fault && outcome.fault->message != reason) {
      log::warn(outcome.fault->message);
    }
  }

  Job& job_;
  ProgressThread& progress_;
  receiver::EngineThread* engine_thread_;
  PhaseWork work_;
  ProgressThread::Activity activity_;  // last, so that it ends before the work's locks do
};

void begin_call(Job& job, const commit::Request& request) {
  job.progress().with_protocol(
      [&](RankProtocol& it) { it.participant().begin(request, Clock::now()); });
  if (CoordinatorState* const coordinator_state = job.coordinator_state()) {
    coordinator_state->changes.apply(request);
    coordinator_state->servers.begin_attempt();
  }
  job.progress().with_protocol([](RankProtocol& it) { it.participant().announce(Clock::now()); });
}

/// Once no update can come, makes the threads that wait at a closed gate throw a ClosedError.
void close_if_orphaned(Job& job) {
  const auto is_orphaned = [](RankProtocol& it) { return it.participant().is_orphaned(); };
  if (job.receiver() && job.progress().with_protocol(is_orphaned) && !job.lacks_trainer()) {
    job.receiver()->engine.close();
  }
}

/// Throws if the trainer has died. An engine that will wait for the next trainer only logs the
/// death.
void report_death(Job& job) {
  const std::optional<Fault> death =
      job.progress().with_protocol([](RankProtocol& it) { return it.participant().take_death(); });
  if (death && job.lacks_trainer()) {
    log::warn(death->message);
  } else if (death) {
    throw_fault(*death);
  }
}

}  // namespace

void set_up(Job& job, const std::function<void()>& on_wait, bool is_elastic) {
  Update update(job, nullptr, on_wait);
  begin_call(job, {.kind = CallKind::setup});
  const std::optional<Fault> fault = update.take_part().value().fault;
  if (!fault) {
    return;
  }
  const bool is_loss = fault->kind == Fault::Kind::lost || fault->kind == Fault::Kind::stalled;
  if (!is_elastic || !is_loss || !job.has_epoch() || job.epoch().view.trains(fault->rank)) {
    throw_fault(*fault);
  }
  log::warn(text("an engine was lost while the job formed: ", fault->message));
}

Report send(Job& job, Call& call, const std::function<void(Ticket)>& on_ticket) {
  Update update(job, &call, job.options().on_wait);
  begin_call(job, call.request());
  const Outcome outcome = update.take_part({}, on_ticket).value();
  close_if_orphaned(job);
  return update.conclude(outcome);
}

std::optional<Report> receive(Job& job, const std::stop_token& stop, Ticket after) {
  do {
    if (job.lacks_trainer()) {
      after = 0;  // a ticket counts one trainer's calls
      if (!job.join_next_trainer(stop)) {
        break;
      }
    }
    if (!job.has_trainer()) {
      break;
    }
    Update update(job, nullptr, job.options().on_wait);
    job.progress().with_protocol(
        [&](RankProtocol& it) { it.participant().listen(after, Clock::now()); });
    const std::optional<Outcome> outcome = update.take_part(stop);
    close_if_orphaned(job);
    if (outcome) {
      return update.conclude(*outcome);
    }
    report_death(job);
  } while (job.lacks_trainer());
  return std::nullopt;
}

}  // namespace weightcast::runtime
