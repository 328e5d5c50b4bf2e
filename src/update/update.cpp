#include "update/update.hpp"

#include "base/text.hpp"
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
      job_.source->unbind();
    }
    if (!outcome.fault) {
      return {.version = version_,
              .seconds = outcome.seconds,
              .pause_seconds = outcome.highest.pause_seconds,
              .bytes_sent_max = outcome.highest.bytes_sent,
              .bytes_received_max = outcome.highest.bytes_received,
              .buckets = itinerary_->buckets};
    }

    protocol::Fault fault = *outcome.fault;
    if (job_.engine && !committed_) {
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
        prepare(order.request);
        break;
      case Phase::hold:
        answer.steps = job_.engine ? job_.engine->hold() : 0;
        break;
      case Phase::pause:
        if (job_.engine) {
          job_.engine->pause(order.steps, courier);
        }
        if (order.reconnect && job_.rank == job_.member->team().coordinator) {
          answer.invitation = job_.connector->invite();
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
        answer.costs = costs_;
        break;
    }
  }

  /// All that can be refused is refused here, while the engines still generate.
  void prepare(const Request& request) {
    version_ = request.version;
    if (own_request_) {
      // The hook may be a collective of the trainer's, so it runs whatever else is wrong.
      job_.source->await(own_request_->version);
      check_agreement(*own_request_, request);
    }
    itinerary_ = &job_.itinerary(request.subset);
    job_.reserve_ring(*itinerary_);
    if (job_.source) {
      job_.source->bind(*itinerary_);
    }
    if (job_.target) {
      job_.target->check(itinerary_->writes);
    }
  }

  void check_agreement(const Request& own, const Request& announced) const {
    if (own != announced) {
      throw PlanError(text("rank ", job_.member->team().coordinator, " sends version ",
                           announced.version, " but rank ", job_.rank, " sends version ",
                           own.version, own.subset == announced.subset ? "" : " of other tensors",
                           "; call update() with the same arguments on every trainer rank"));
    }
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
    const device::Await await = [&](device::Event& event) {
      courier.await([&] { return event.done(); });
    };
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
      slot.pack(job_.source->copies(visit));
    };
    const auto deliver = [&](const plan::Visit& visit, device::Slot& slot) {
      unless_refused([&](Target& target) {
        for (const plan::Index parameter : visit.opens) {
          target.restore(parameter, itinerary_->writes[parameter]);
        }
        slot.unpack(target.copies(visit), await);
        for (const plan::Index parameter : visit.closes) {
          target.post_process(parameter);
          courier.note_progress();
        }
      });
    };

    const std::shared_ptr<Ring> ring = job_.wire.ring;  // outlives an abort by the courier
    courier.carry(job_.wire);
    costs_ = run_pipeline(*itinerary_, *ring, job_.rank, courier, pack, deliver);
    unless_refused([&](Target& target) {
      for (const plan::Index parameter : itinerary_->unfed) {
        target.restore(parameter, itinerary_->writes[parameter]);
        target.post_process(parameter);
      }
      job_.engine->drop_caches();
    });
    await(*job_.device->record());
    if (refusal) {
      std::rethrow_exception(refusal);
    }
  }

  void resume() {
    committed_ = true;
    if (job_.engine) {
      job_.target->commit();
      costs_.pause_seconds = job_.engine->resume(version_).count();
    }
  }

  Job& job_;
  const std::optional<Request>& own_request_;
  Version version_ = 0;
  const plan::Itinerary* itinerary_ = nullptr;
  protocol::Costs costs_;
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
