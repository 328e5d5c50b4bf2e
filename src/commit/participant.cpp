#include "commit/participant.hpp"

#include <algorithm>

#include "base/text.hpp"

namespace weightcast::commit {

RecoveryAction recovery_of(const Outcome& outcome, Mode mode, bool resumed) {
  if (outcome.fault && outcome.fault->kind == Fault::Kind::dropped) {
    return RecoveryAction::retire;
  }
  return !resumed && has_begun(outcome.reached, overwriting(mode), mode) ? RecoveryAction::stay_shut
                                                                         : RecoveryAction::serve_on;
}

Participant::Participant(const Rules& rules, Team team, int rank)
    : rules_(rules),
      rank_(rank),
      coordinator_name_(team.name(rules.coordinator)),
      stamp_{.epoch = team.epoch} {
  if (rank_ == rules_.coordinator) {
    coordinator_.emplace(rules_, std::move(team), outbox_);
  }
}

void Participant::begin(Request request, Time now) {
  engage(stamp_.attempt + 1, now);
  if (orphaned_by_) {
    give_up(*orphaned_by_);
  } else if (coordinator_) {
    coordinator_->announce(stamp_.attempt, std::move(request), now);
  }
}

void Participant::pass_over(Attempt attempt) {
  // An orphan's last outcome may be a dismissal, which has yet to shut the gate.
  if (attempt > 0 && attempt >= stamp_.attempt && !orphaned_by_) {
    stamp_.attempt = attempt;
    engaged_ = false;
    instructions_.clear();
  }
}

void Participant::hear(int from, const Message& message, Time now) {
  std::visit(
      [&](const auto& content) {
        if constexpr (requires { coordinator_->hear(from, content, now); }) {
          if (coordinator_) {
            coordinator_->hear(from, content, now);
          }
        }
        if constexpr (requires { obey(content, now); }) {
          if (from == rules_.coordinator && !orphaned_by_) {
            last_heard_ = now;
            obey(content, now);
          }
        }
      },
      message);
}

void Participant::hear_of_death(int rank, Time now) {
  if (coordinator_) {
    coordinator_->hear_of_death(rank, now);
  } else if (rank == rules_.coordinator && !orphaned_by_) {
    lose_coordinator({Fault::Kind::lost, rank,
                      text(coordinator_name_, ", which leads the update, has died or been replaced",
                           whereabouts(), "; restart the trainer")},
                     /*may_be_replaced=*/true);
  }
}

void Participant::tick(Time now) {
  const Time::duration gap = now - std::exchange(last_tick_, now);
  if (!engaged_) {
    return;
  }
  if (gap > 2 * rules_.heartbeat_interval()) {
    last_heard_ = std::min(last_heard_ + gap, now);
    if (coordinator_) {
      coordinator_->overlook(gap, now);
    }
  }
  if (now - last_heartbeat_ >= rules_.heartbeat_interval()) {
    last_heartbeat_ = now;
    outbox_.emplace_back(rules_.coordinator, heartbeat_);
  }
  if (coordinator_) {
    coordinator_->tick(now);
  } else if (withdrawn_ && now - withdrawn_->second >= rules_.heartbeat_interval()) {
    give_up(withdrawn_->first);
  } else if (now - last_heard_ >= rules_.timeout) {
    give_up({Fault::Kind::lost, rules_.coordinator,
             text(coordinator_name_, ", which leads the update, ",
                  phase_ ? "fell silent" : "did not call update()", whereabouts(),
                  " (the timeout is ", rules_.timeout.count(), " s); check that it is alive")});
  }
}

std::optional<Instruction> Participant::next_instruction() {
  if (instructions_.empty()) {
    return std::nullopt;
  }
  Instruction next = std::move(instructions_.front());
  instructions_.pop_front();
  return next;
}

void Participant::answer(Answer answer) {
  if (engaged_ && answer.stamp == stamp_ && answer.phase == phase_) {
    answered_yes_ = !answer.fault;
    outbox_.emplace_back(rules_.coordinator, std::move(answer));
  }
}

void Participant::withdraw(Fault fault, Time now) {
  if (engaged_ && !withdrawn_) {
    outbox_.emplace_back(rules_.coordinator, AbortRequest{stamp_.attempt, fault});
    withdrawn_.emplace(std::move(fault), now);
  }
}

void Participant::break_down(Fault fault, Time now) {
  if (orphaned_by_) {
    return;
  }
  if (!coordinator_) {  // which often hosts the store, and takes it along when it dies
    fault.message += text("\nSo ", coordinator_name_, ", which leads the update, was lost",
                          whereabouts(), ", and may have died.");
  }
  orphaned_by_ = fault;
  if (coordinator_) {
    coordinator_->hear(rank_, AbortRequest{stamp_.attempt, fault}, now);
  }
  if (engaged_) {
    give_up(std::move(fault));
  } else if (!has_outcome()) {
    end({.stamp = stamp_, .fault = std::move(fault)});
  }
}

void Participant::say_farewell(bool on_purpose) {
  if (std::exchange(said_farewell_, true)) {
    return;
  }
  for (const int rank :
       coordinator_ ? coordinator_->membership().team().ranks() : std::vector{rules_.coordinator}) {
    if (rank != rank_) {
      outbox_.emplace_back(rank, Leave{on_purpose});
    }
  }
  orphaned_by_ = {Fault::Kind::usage, rank_, text("rank ", rank_, " has called leave()")};
  may_get_new_trainer_ = false;
}

bool Participant::is_cut_short() const {
  return std::ranges::any_of(instructions_,
                             [](const auto& it) { return std::holds_alternative<Outcome>(it); });
}

bool Participant::has_outcome() const {
  const auto* last = instructions_.empty() ? nullptr : std::get_if<Outcome>(&instructions_.back());
  return last != nullptr && !last->starts_over;
}

void Participant::engage(Attempt attempt, Time now) {
  stamp_.attempt = attempt;
  engaged_ = true;
  phase_.reset();
  withdrawn_.reset();
  answered_yes_ = false;
  heartbeat_ = {.stamp = stamp_};
  last_heartbeat_ = last_heard_ = last_tick_ = now;
}

void Participant::obey(const Order& order, Time now) {
  const bool opens_run = order.phase == Phase::prepare;
  if (opens_run && order.stamp.epoch >= stamp_.epoch) {
    if (!engaged_ && order.stamp.attempt > stamp_.attempt) {
      engage(order.stamp.attempt, now);
    }
    if (engaged_ && !phase_ && order.stamp.attempt == stamp_.attempt) {
      heartbeat_.stamp = stamp_ = order.stamp;
      is_update_ = order.request.kind == Request::Kind::update;
    }
  }
  if (engaged_ && order.stamp == stamp_ && opens_run != phase_.has_value()) {
    phase_ = order.phase;
    optional_ = order.optional;
    answered_yes_ = heartbeat_.starved = heartbeat_.answers_probe = false;
    heartbeat_.wire_fault.reset();
    instructions_.emplace_back(order);
  }
}

void Participant::obey(const Outcome& outcome, Time /*now*/) {
  if (!engaged_ || outcome.stamp != stamp_) {
    return;
  }
  if (outcome.starts_over) {
    phase_.reset();
    answered_yes_ = false;
    instructions_.emplace_back(outcome);
  } else {
    end(outcome);
  }
}

void Participant::obey(const LeaderHeartbeat& pulse, Time /*now*/) {
  if (engaged_ && pulse.stamp == stamp_ && pulse.is_probe) {
    heartbeat_.answers_probe = true;
    outbox_.emplace_back(rules_.coordinator, heartbeat_);
  }
}

void Participant::obey(const Evict& dismissal, Time /*now*/) {
  Fault fault = dismissal.fault;
  fault.kind = Fault::Kind::dropped;
  orphaned_by_ = fault;
  end({.stamp = stamp_, .fault = std::move(fault), .strands_transfers = true});
}

void Participant::obey(const Leave& farewell, Time /*now*/) {
  lose_coordinator({Fault::Kind::lost, rules_.coordinator,
                    text(coordinator_name_, " has left; make a new Broadcaster on every rank")},
                   !farewell.on_purpose);
}

void Participant::lose_coordinator(Fault fault, bool may_be_replaced) {
  orphaned_by_ = fault;
  may_get_new_trainer_ = may_be_replaced;
  if (engaged_) {
    give_up(std::move(fault));
  }
}

void Participant::end(Outcome outcome) {
  engaged_ = false;
  instructions_.emplace_back(std::move(outcome));
}

/// After a yes, the others may be a phase ahead.
void Participant::give_up(Fault fault) {
  outbox_.emplace_back(rules_.coordinator, AbortRequest{stamp_.attempt, fault});
  const Phase phase = phase_.value_or(Phase::prepare);
  const Phase reached = answered_yes_ && is_update_ ? after(phase, rules_.mode, optional_) : phase;
  if (reached == Phase::resume && phase != Phase::resume) {
    fault.kind = Fault::Kind::in_doubt;
    fault.message += text("\nRank ", rank_,
                          " voted yes and never heard the decision, so its gate "
                          "stays shut until the next update.");
  }
  end({.stamp = stamp_,
       .reached = reached,
       .fault = std::move(fault),
       .strands_transfers = has_begun(reached, Phase::connect, rules_.mode)});
}

std::string Participant::whereabouts() const {
  return engaged_ && phase_ ? text(" while ", doing(*phase_)) : "";
}

}  // namespace weightcast::commit
