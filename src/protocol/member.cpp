#include "protocol/member.hpp"

#include "base/text.hpp"

namespace weightcast::protocol {

Member::Member(Team team, int rank) : team_(std::move(team)), rank_(rank) {
  if (rank_ == team_.coordinator) {
    coordinator_.emplace(team_, outbox_);
  }
}

void Member::begin(Request request, Time now) {
  engage(attempt_ + 1, now);
  if (orphaned_by_) {
    give_up(*orphaned_by_);
  } else if (coordinator_) {
    coordinator_->announce(attempt_, std::move(request), now);
  }
}

void Member::pass_over(Attempt attempt) {
  if (attempt > 0 && attempt >= attempt_) {
    attempt_ = attempt;
    engaged_ = false;
    instructions_.clear();
  }
}

void Member::hear(int from, const Message& message, Time now) {
  std::visit(
      [&](const auto& content) {
        if constexpr (requires { coordinator_->hear(from, content, now); }) {
          if (coordinator_) {
            coordinator_->hear(from, content, now);
          }
        }
      },
      message);
  if (from != team_.coordinator) {
    return;
  }

  last_heard_ = now;
  if (const auto* order = std::get_if<Order>(&message)) {
    follow(*order, now);
  } else if (const auto* outcome = std::get_if<Outcome>(&message)) {
    if (engaged_ && outcome->attempt == attempt_) {
      end(*outcome);
    }
  } else if (std::holds_alternative<Farewell>(message)) {
    orphaned_by_ = departure_of(from);
    if (engaged_) {
      give_up(*orphaned_by_);
    }
  }
}

void Member::tick(Time now) {
  if (!engaged_) {
    return;
  }
  if (now - last_heartbeat_ >= team_.heartbeat_interval()) {
    last_heartbeat_ = now;
    outbox_.emplace_back(team_.coordinator, heartbeat_);
  }
  if (coordinator_) {
    coordinator_->tick(now);
  } else if (withdrawn_ && now - withdrawn_->second >= team_.heartbeat_interval()) {
    give_up(withdrawn_->first);
  } else if (now - last_heard_ >= team_.timeout) {
    give_up({Fault::Kind::lost, team_.coordinator,
             text("rank ", team_.coordinator, ", which leads the update, ",
                  phase_ ? text("fell silent while ", doing(*phase_)) : "did not call update()",
                  " (the timeout is ", team_.timeout.count(), " s); check that it is alive")});
  }
}

std::optional<Instruction> Member::next_instruction() {
  if (instructions_.empty()) {
    return std::nullopt;
  }
  Instruction next = std::move(instructions_.front());
  instructions_.pop_front();
  return next;
}

void Member::answer(Answer answer) {
  if (engaged_) {
    answered_yes_ = !answer.fault;
    outbox_.emplace_back(team_.coordinator, std::move(answer));
  }
}

void Member::withdraw(Fault fault, Time now) {
  if (engaged_ && !withdrawn_) {
    outbox_.emplace_back(team_.coordinator, Withdrawal{attempt_, fault});
    withdrawn_.emplace(std::move(fault), now);
  }
}

void Member::break_down(Fault fault, Time now) {
  if (orphaned_by_) {
    return;
  }
  orphaned_by_ = fault;
  if (coordinator_) {
    coordinator_->hear(rank_, Withdrawal{attempt_, fault}, now);
  }
  if (engaged_) {
    give_up(std::move(fault));
  } else if (!has_outcome()) {
    end({.attempt = attempt_, .fault = std::move(fault)});
  }
}

void Member::say_farewell() {
  for (int rank = 0; rank < team_.size(); ++rank) {
    if (rank != rank_ && (coordinator_ || rank == team_.coordinator)) {
      outbox_.emplace_back(rank, Farewell{});
    }
  }
}

bool Member::has_outcome() const {
  return !instructions_.empty() && std::holds_alternative<Outcome>(instructions_.back());
}

void Member::engage(Attempt attempt, Time now) {
  attempt_ = attempt;
  engaged_ = true;
  phase_.reset();
  withdrawn_.reset();
  answered_yes_ = false;
  heartbeat_ = {.attempt = attempt};
  last_heartbeat_ = last_heard_ = now;
}

void Member::follow(const Order& order, Time now) {
  if (!engaged_ && order.attempt > attempt_ && order.phase == Phase::prepare) {
    engage(order.attempt, now);
  }
  if (engaged_ && order.attempt == attempt_) {
    phase_ = order.phase;
    answered_yes_ = heartbeat_.starved = false;
    instructions_.emplace_back(order);
  }
}

void Member::end(Outcome outcome) {
  engaged_ = false;
  instructions_.emplace_back(std::move(outcome));
}

void Member::give_up(Fault fault) {
  outbox_.emplace_back(team_.coordinator, Withdrawal{attempt_, fault});
  const Phase phase = phase_.value_or(Phase::prepare);
  if (answered_yes_ && phase == Phase::transfer) {
    fault.kind = Fault::Kind::in_doubt;
    fault.message += text("\nRank ", rank_,
                          " voted yes and never heard the decision, so its gate "
                          "stays shut until the next update.");
  }
  end({.attempt = attempt_,
       .reached = answered_yes_ ? after(phase) : phase,
       .fault = std::move(fault)});
}

}  // namespace weightcast::protocol
