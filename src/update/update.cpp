#include "update/update.hpp"

#include <algorithm>
#include <iterator>
#include <utility>

#include "base/text.hpp"
#include "update/inspection.hpp"
#include "update/transfer.hpp"
#include "update/user_code.hpp"

namespace weightcast::update {
namespace {

using protocol::Answer;
using protocol::Order;
using protocol::Outcome;
using protocol::Phase;
using protocol::Request;

class Update {
 public:
  Update(Job& job, std::optional<Request> own_request, std::function<void()> errand)
      : job_(job), own_request_(std::move(own_request)), errand_(std::move(errand)) {}

  std::optional<Report> take_part(const std::stop_token& stop) {
    const std::optional<Outcome> outcome = await_outcome(stop);
    if (job_.engine && job_.member->orphaned()) {
      job_.engine->close();
    }
    return outcome ? std::optional(conclude(*outcome)) : std::nullopt;
  }

 private:
  [[nodiscard]] bool is_check() const { return request_.kind == Request::Kind::check; }

  /// Follows orders until there is an outcome.
  std::optional<Outcome> await_outcome(const std::stop_token& stop) {
    Courier courier(*job_.member, *job_.channel, Lookout(job_.on_wait()));
    // Once an update has begun, only its outcome ends it.
    for (auto next = courier.next(stop); next; next = courier.next()) {
      if (const auto* outcome = std::get_if<Outcome>(&*next)) {
        return *outcome;
      }
      const Order& order = std::get<Order>(*next);
      Answer answer{.attempt = order.attempt, .phase = order.phase};
      try {
        carry_out(order, courier, answer);
      } catch (const Interrupted&) {
        continue;
      } catch (const std::exception&) {
        answer.fault = protocol::current_fault(job_.rank, doing(order.phase));
        if (job_.source && is_check()) {
          job_.source->drain();  // the others cannot answer until it has
        }
      }
      courier.answer(std::move(answer));
    }
    return std::nullopt;
  }

  /// Leaves the rank in the state that the outcome calls for.
  Report conclude(const Outcome& outcome) {
    if (wire_lock_ && outcome.strands_transfers()) {
      job_.wire.abort();
    }
    if (job_.source) {
      if (others_read_on(outcome)) {
        job_.source->drain();
      }
      job_.source->forget();
    }
    if (!outcome.fault && request_.kind != Request::Kind::update) {
      return {.version = job_.engine ? job_.engine->gate().version().value_or(0) : 0,
              .seconds = outcome.seconds,
              .changed = false,
              .is_check = true};
    }
    if (!outcome.fault) {
      return {.version = request_.version,
              .seconds = outcome.seconds,
              .pause_seconds = outcome.highest.pause_seconds,
              .bytes_sent_max = outcome.highest.bytes_sent,
              .bytes_received_max = outcome.highest.bytes_received,
              .buckets = itinerary_->buckets,
              .changed = outcome.highest.changed};
    }

    protocol::Fault fault = *outcome.fault;
    if (awake_ && !committed_) {
      if (outcome.reached >= Phase::transfer) {
        shut();  // even if untouched: others may be, and nobody resumes alone
      }
      job_.target->abandon();
      try {
        job_.engine->back_out();
      } catch (const HookError& error) {
        fault.message += text("\nThen ", error.what());
      }
    }
    raise(fault);
  }

  /// Whether the other trainer ranks may have begun their streams, and can all finish them.
  [[nodiscard]] bool others_read_on(const Outcome& outcome) const {
    const bool trainer_is_lost = outcome.fault &&
                                 outcome.fault->kind >= protocol::Fault::Kind::lost &&
                                 job_.member->team().trainers[outcome.fault->rank];
    return !trainer_is_lost && (is_check() || outcome.reached >= Phase::transfer);
  }

  void carry_out(const Order& order, Courier& courier, Answer& answer) {
    switch (order.phase) {
      case Phase::prepare:
        request_ = order.request;
        prepare(courier, answer);
        break;
      case Phase::compare:
        if (!order.digests.empty()) {
          compare(order.digests);
        }
        break;
      case Phase::hold:
        job_.neighbours->forget_rings();
        answer.steps = job_.engine ? job_.engine->hold() : 0;
        break;
      case Phase::pause:
        if (job_.engine) {
          job_.engine->pause(order.steps, courier.waiter());
          await_stream(courier);
        }
        if (order.reconnect && job_.rank == job_.member->team().coordinator) {
          answer.payload = job_.connector->invite();
        }
        break;
      case Phase::transfer:
        shut();
        if (order.reconnect) {
          reconnect(order.invitation);
        }
        transferred_ = transfer(job_, *itinerary_, order.attempt, courier);
        break;
      case Phase::resume:
        resume();
        answer.tally = transferred_.tally;
        break;
    }
  }

  /// All that can be refused is refused here, while the engines still generate.
  void prepare(Courier& courier, Answer& answer) {
    if (own_request_) {
      prepare_trainer(*own_request_, courier);
    }
    if (request_.kind == Request::Kind::errand) {
      return;
    }
    if (job_.sleeper) {
      awake_ = job_.sleeper->keep_awake();
      job_.engine->check_ready();
    }
    if (is_check()) {
      answer.payload = encode(inspect(job_, audit_.emplace(job_.roster()), courier));
      return;
    }
    wire_lock_ = std::unique_lock(job_.wire_mutex);
    answer.disconnected = !job_.wire.connection;
    itinerary_ = &job_.itinerary(request_.subset);
    job_.reserve_ring(*itinerary_);
    if (job_.source && !job_.source->streams()) {
      for (const plan::Visit& visit : itinerary_->visits) {
        job_.source->find(visit.packs);
      }
    }
    if (job_.target) {
      job_.target->check(itinerary_->writes);
    }
  }

  void prepare_trainer(const Request& own, Courier& courier) {
    // The hook may be a collective of the trainer's, so it runs whatever else is wrong.
    if (own.kind == Request::Kind::update) {
      job_.source->await(own.version);
    }
    check_agreement(own, request_);
    if (own.kind == Request::Kind::errand) {
      run_user_code(job_.rank, errand_, "the work of together()");
      return;
    }
    job_.source->begin();
    await_stream(courier);
  }

  void check_agreement(const Request& own, const Request& announced) const {
    const auto deed = [](const Request& request) -> std::string {
      if (request.kind == Request::Kind::update) {
        return text(" sends version ", request.version);
      }
      return request.kind == Request::Kind::check ? " calls check()" : " calls together()";
    };
    if (own != announced) {
      throw PlanError(text("rank ", job_.member->team().coordinator, deed(announced), " but rank ",
                           job_.rank, deed(own),
                           own.subset == announced.subset ? "" : " of other tensors",
                           "; make the same calls on every trainer rank"));
    }
  }

  void compare(const std::vector<Bytes>& digests) const {
    std::vector<plan::Statement> statements;
    std::ranges::transform(digests, std::back_inserter(statements), decode<plan::Statement>);
    audit_.value().compare(statements);
  }

  /// The stream may still be writing host tensors, or hold collectives that ours must follow.
  void await_stream(Courier& courier) const {
    for_events(courier.waiter())(*job_.device->record());
  }

  void shut() {
    if (job_.engine) {
      job_.engine->shut();
      job_.target->invalidate(itinerary_->writes);
    }
  }

  void reconnect(const Bytes& invitation) {
    job_.wire.abort();
    job_.reserve_ring(*itinerary_);
    job_.wire.connection = job_.connector->connect(invitation);
  }

  void resume() {
    committed_ = true;
    job_.neighbours->forget_rings();
    protocol::Tally& tally = transferred_.tally;
    const std::pair sent(request_.subset, transferred_.packed.value_or(0));
    tally.changed = std::exchange(job_.last_sent, sent) != sent && transferred_.packed;
    if (job_.engine) {
      job_.target->commit();
      tally.pause_seconds = job_.engine->resume(request_.version).count();
    }
  }

  Job& job_;
  std::optional<Request> own_request_;
  std::function<void()> errand_;
  Request request_;
  // Both from `prepare`; the first on a rank with an engine.
  std::unique_lock<Exclusion> awake_;
  std::unique_lock<Exclusion> wire_lock_;
  std::optional<plan::Audit> audit_;
  const plan::Itinerary* itinerary_ = nullptr;
  Transferred transferred_;
  bool committed_ = false;
};

}  // namespace

Report lead(Job& job, const Request& request, const std::function<void()>& errand) {
  job.member->begin(request, Clock::now());
  return Update(job, request, errand).take_part({}).value_or(Report());
}

std::optional<Report> follow(Job& job, const std::stop_token& stop) {
  return Update(job, std::nullopt, {}).take_part(stop);
}

}  // namespace weightcast::update
