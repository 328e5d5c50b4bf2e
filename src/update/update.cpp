#include "update/update.hpp"

#include <algorithm>
#include <iterator>
#include <utility>

#include "base/text.hpp"
#include "update/inspection.hpp"
#include "update/pipeline.hpp"

namespace weightcast::update {
namespace {

using protocol::Answer;
using protocol::Order;
using protocol::Outcome;
using protocol::Phase;
using protocol::Request;

class Update {
 public:
  Update(Job& job, const std::optional<Request>& own_request)
      : job_(job), own_request_(own_request) {}

  /// Follows orders until there is an outcome.
  std::optional<Outcome> follow(const std::stop_token& stop) {
    Courier courier(*job_.member, *job_.channel);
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
      }
      courier.answer(std::move(answer));
    }
    return std::nullopt;
  }

  /// Leaves the rank in the state that the outcome calls for.
  Report conclude(const Outcome& outcome) {
    if (outcome.strands_transfers()) {
      job_.wire.abort();
    }
    if (job_.source) {
      job_.source->forget();
    }
    if (!outcome.fault && request_.is_check) {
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

 private:
  void carry_out(const Order& order, Courier& courier, Answer& answer) {
    switch (order.phase) {
      case Phase::prepare:
        answer.disconnected = !job_.wire.connection;
        prepare(order.request, courier);
        if (request_.is_check) {
          answer.payload = encode(inspect(job_, audit_.emplace(job_.roster()), courier));
        }
        break;
      case Phase::compare:
        if (!order.digests.empty()) {
          compare(order.digests);
        }
        break;
      case Phase::hold:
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
        transfer(courier);
        break;
      case Phase::resume:
        resume();
        answer.tally = tally_;
        break;
    }
  }

  /// All that can be refused is refused here, while the engines still generate.
  void prepare(const Request& request, Courier& courier) {
    request_ = request;
    if (own_request_) {
      // The hook may be a collective of the trainer's, so it runs whatever else is wrong.
      if (!own_request_->is_check) {
        job_.source->await(own_request_->version);
      }
      check_agreement(*own_request_, request);
      await_stream(courier);
    }
    if (job_.sleeper) {
      awake_ = job_.sleeper->keep_awake();
    }
    if (request.is_check) {
      return;
    }
    itinerary_ = &job_.itinerary(request.subset);
    job_.reserve_ring(*itinerary_);
    if (job_.source) {
      for (const plan::Visit& visit : itinerary_->visits) {
        job_.source->find(visit.packs);
      }
    }
    if (job_.target) {
      job_.target->check(itinerary_->writes);
    }
  }

  void check_agreement(const Request& own, const Request& announced) const {
    const auto deed = [](const Request& request) {
      return request.is_check ? " calls check()" : text(" sends version ", request.version);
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

  /// Returning is a yes vote, so by then every byte has landed and been post-processed.
  void transfer(Courier& courier) {
    const device::Await await = for_events(courier.waiter());
    DigestSums& sums = *job_.sums;
    sums.begin();
    // After a layout or a hook has thrown, this rank only relays, so that nobody hangs.
    std::exception_ptr refusal;
    const auto unless_refused = [&](const auto& work) {
      try {
        if (job_.target && !refusal) {
          work(*job_.target);
        }
      } catch (const HookError&) {
        refusal = std::current_exception();
      }
    };
    const auto pack = [&](const plan::Visit& visit, device::Slot& slot) {
      const std::vector<BoundCopy> copies = job_.source->bind(visit.packs);
      slot.pack(table_of(copies));
      for (const BoundCopy& copy : copies) {
        // A GPU reads later, when the slot may have moved on to another bucket.
        sums.add(copy.memory == device::Memory::host ? in_bucket(copy, slot) : copy,
                 (2 * packs_++) + 1, sent_digest_);
      }
      sums.launch();
    };
    const auto deliver = [&](const plan::Visit& visit, device::Slot& slot) {
      unless_refused([&](Target& target) {
        for (const plan::Index parameter : visit.opens) {
          target.restore(parameter, itinerary_->writes[parameter]);
        }
        target.unpack(visit, slot, await, sums);
        for (const plan::Index parameter : visit.closes) {
          target.post_process(parameter, sums);
          courier.note_progress();
        }
      });
    };

    const std::shared_ptr<Ring> ring = job_.wire.ring;  // outlives an abort by the courier
    courier.carry(job_.wire);
    tally_ = run_pipeline(*itinerary_, *ring, job_.rank, courier, pack, deliver);
    unless_refused([&](Target& target) {
      for (const plan::Index parameter : itinerary_->unfed) {
        target.restore(parameter, itinerary_->writes[parameter]);
        target.post_process(parameter, sums);
      }
      job_.engine->drop_caches();
    });
    sums.settle(await);
    await_stream(courier);
    if (refusal) {
      std::rethrow_exception(refusal);
    }
  }

  void resume() {
    committed_ = true;
    const std::pair sent(request_.subset, sent_digest_);
    tally_.changed = std::exchange(job_.last_sent, sent) != sent && packs_ > 0;
    if (job_.engine) {
      job_.target->commit();
      tally_.pause_seconds = job_.engine->resume(request_.version).count();
    }
  }

  Job& job_;
  const std::optional<Request>& own_request_;
  Request request_;
  std::unique_lock<Sleeper::Mutex> awake_;  // from `prepare`, on a rank with an engine
  std::optional<plan::Audit> audit_;
  const plan::Itinerary* itinerary_ = nullptr;
  protocol::Tally tally_;
  std::uint64_t packs_ = 0;
  std::uint64_t sent_digest_ = 0;
  bool committed_ = false;
};

}  // namespace

std::optional<Report> take_part(Job& job, const std::optional<Request>& request,
                                const std::stop_token& stop) {
  if (request) {
    job.member->begin(*request, Clock::now());
  }
  Update update(job, request);
  const std::optional<Outcome> outcome = update.follow(stop);
  if (job.engine && job.member->orphaned()) {
    job.engine->close();
  }
  return outcome ? std::optional(update.conclude(*outcome)) : std::nullopt;
}

}  // namespace weightcast::update
