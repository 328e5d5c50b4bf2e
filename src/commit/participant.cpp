#include "commit/participant.hpp"

#include <algorithm>

#include "base/text.hpp"

namespace weightcast::commit {
namespace {

template <typename Alternative>
bool holds_any(const auto& variants) {
  return std::ranges::any_of(
      variants, [](const auto& it) { return std::holds_alternative<Alternative>(it); });
}

}  // namespace

RecoveryAction recovery_of(const Outcome& outcome, Mode mode, bool resumed) {
  if (outcome.fault && outcome.fault->kind == Fault::Kind::dropped) {
    return RecoveryAction::retire;
  }
  return !resumed && has_begun(outcome.reached, overwriting(mode), mode)
             ? RecoveryAction::stay_closed
             : RecoveryAction::serve_on;
}

void Participant::follow(int coordinator, std::string name) {
  rules_.coordinator = coordinator;
  coordinator_name_ = std::move(name);
}

void Participant::lead(View first, Time now) {
  coordinator_.emplace(rules_, std::move(first), outbox_);
  for (const auto& [rank, how] : std::exchange(early_departures_, {})) {
    coordinator_->hear(rank, Leave{how}, now);
  }
}

void Participant::begin(Request request, Time now) {
  call_ = std::move(request);
  pinged_.reset();
  phase_.reset();
  last_heard_ = last_tick_ = now;
  if (orphaned_by_) {
    give_up(*orphaned_by_);
  }
}

void Participant::announce(Time now) {
  if (coordinator_ && call_) {
    enter({.attempt = coordinator_->announce(*call_, now)}, now);
  }
}

void Participant::listen(Attempt after, Time now) {
  passed_ = std::max(passed_, after);
  is_listening_ = true;
  process_backlog(now);
}

bool Participant::stop_listening() {
  is_listening_ = is_engaged();
  return !is_listening_;
}

void Participant::hear(int from, Message message, Time now) {
  std::visit(
      [&](const auto& content) {
        if constexpr (requires { coordinator_->hear(from, content, now); }) {
          if (coordinator_) {
            coordinator_->hear(from, content, now);
          }
        }
      },
      message);
  if (const auto* leave = std::get_if<Leave>(&message); leave != nullptr && !coordinator_) {
    early_departures_.emplace(from, leave->how);
  }
  if (from != rules_.coordinator || orphaned_by_) {
    return;
  }
  last_heard_ = now;
  if (const auto* evict = std::get_if<Evict>(&message)) {
    eviction_ = eviction_.value_or(evict->fault);
  }
  const bool is_heartbeat = std::holds_alternative<LeaderHeartbeat>(message);
  if (const auto* ping = std::get_if<Ping>(&message)) {
    is_ping_due_ &= ping->attempt != pinged_;
  } else if (is_in_attempt_ || !is_heartbeat ||
             (!backlog_.empty() && std::holds_alternative<Order>(backlog_.back()))) {
    // One heartbeat is queued behind a waiting order. It tells `awaits_ping` that the order is old.
    backlog_.push_back(std::move(message));
  }
  // A call is matched in `tick`, since the attempt's outcome may still be in the channel.
  if (!call_) {
    process_backlog(now);
  }
}

void Participant::tick(Time now) {
  const Time::duration gap = now - std::exchange(last_tick_, now);
  if (is_engaged() && gap > 2 * rules_.heartbeat_interval()) {
    last_heard_ = std::min(last_heard_ + gap, now);
    if (coordinator_) {
      coordinator_->excuse_freeze(gap, now);
    }
  }
  process_backlog(now);
  const bool has_timed_out = now - last_heard_ >= rules_.timeout;
  if (has_timed_out) {
    stop_awaiting_ping(now);
  }
  if (!is_engaged()) {
    return;
  }
  if (is_in_attempt_ && now - last_heartbeat_ >= rules_.heartbeat_interval()) {
    last_heartbeat_ = now;
    outbox_.push_back({{rules_.coordinator}, heartbeat_});
  }
  if (coordinator_) {
    coordinator_->tick(now);
  } else if (aborted_ && now - aborted_->second >= rules_.heartbeat_interval()) {
    give_up(aborted_->first);
  } else if (has_timed_out) {
    give_up({Fault::Kind::lost, rules_.coordinator,
             text(coordinator_name_, ", which leads the update, ",
                  is_in_attempt_ ? "fell silent" : "did not call update()", whereabouts(),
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
  if (is_in_attempt_ && answer.stamp == stamp_ && answer.phase == phase_) {
    answered_yes_ = !answer.fault;
    outbox_.push_back({{rules_.coordinator}, std::move(answer)});
  }
}

void Participant::abort(Fault fault, Time now) {
  stop_awaiting_ping(now);
  if (call_) {
    give_up(std::move(fault));
  } else if (is_in_attempt_ && !aborted_) {
    outbox_.push_back({{rules_.coordinator}, AbortRequest{stamp_.attempt, fault}});
    aborted_.emplace(std::move(fault), now);
  }
}

void Participant::break_down(Fault fault) {
  if (orphaned_by_ || channel_failure_) {
    return;
  }
  if (coordinator_ && is_in_attempt_) {
    // The coordinator needs no channel to end the attempt, and may have servers to resume.
    channel_failure_ = fault;
    abort(std::move(fault), last_tick_);
    return;
  }
  if (!coordinator_) {
    fault.message += text("\nSo ", coordinator_name_, ", which leads the update, was lost",
                          whereabouts(), ", and may have died.");
  }
  orphaned_by_ = fault;
  if (is_engaged()) {
    give_up(std::move(fault));
  } else if (is_listening_) {
    end({.stamp = stamp_, .fault = std::move(fault)});
  }
}

void Participant::leave(bool on_purpose, std::vector<int> others) {
  if (std::exchange(has_left_, true)) {
    return;
  }
  std::vector<int> ranks =
      coordinator_ ? coordinator_->members().view().ranks() : std::vector{rules_.coordinator};
  ranks.insert(ranks.end(), others.begin(), others.end());
  std::erase(ranks, rank_);
  outbox_.push_back(
      {std::move(ranks), Leave{on_purpose ? Departure::on_purpose : Departure::closed}});
  orphaned_by_ = {Fault::Kind::usage, rank_, text("rank ", rank_, " has called leave()")};
  may_get_new_trainer_ = false;
}

bool Participant::is_cut_short() const { return holds_any<Outcome>(instructions_); }

void Participant::process_backlog(Time now) {
  while (!backlog_.empty() && (is_engaged() || is_listening_) && !orphaned_by_) {
    const auto* order = std::get_if<Order>(&backlog_.front());
    if (order != nullptr && order->prepare() != nullptr && !is_in_attempt_) {
      // A start-over announces its attempt again, also to a rank that has left that attempt.
      const bool is_new =
          order->stamp.attempt > passed_ || (call_ && call_->kind == CallKind::setup);
      if (is_new && call_ && awaits_ping(*order)) {
        return;
      }
      if (is_new && (!call_ || match_call(*order))) {
        enter(order->stamp, now);
      } else if (is_new && !call_) {
        return;  // the call has been given up, and the announcement waits for the next one
      }
    }
    const Message message = std::move(backlog_.front());
    backlog_.pop_front();
    std::visit(
        [&](const auto& content) {
          if constexpr (requires { obey(content, now); }) {
            obey(content, now);
          }
        },
        message);
  }
}

const Outcome* Participant::find_outcome(Attempt attempt) const {
  for (const Message& message : backlog_) {
    if (const auto* it = std::get_if<Outcome>(&message);
        it != nullptr && it->is_final() && it->stamp.attempt == attempt) {
      return it;
    }
  }
  return nullptr;
}

bool Participant::awaits_ping(const Order& announcement) {
  const Attempt attempt = announcement.stamp.attempt;
  if (find_outcome(attempt) != nullptr || holds_any<Leave>(backlog_) || eviction_) {
    is_ping_due_ = false;
  } else if (pinged_ != attempt &&
             (holds_any<LeaderHeartbeat>(backlog_) || announcement.prepare()->request != call_)) {
    pinged_ = attempt;
    is_ping_due_ = true;
    outbox_.push_back({{rules_.coordinator}, Ping{attempt}});
  }
  return is_ping_due_;
}

void Participant::stop_awaiting_ping(Time now) {
  if (std::exchange(is_ping_due_, false)) {
    process_backlog(now);
  }
}

bool Participant::match_call(const Order& announcement) {
  const Attempt attempt = announcement.stamp.attempt;
  const Outcome* const outcome = find_outcome(attempt);
  const Fault out_of_step{Fault::Kind::plan, rank_,
                          text("rank ", rank_, " made a different call from ", coordinator_name_,
                               "; make the same calls on every trainer rank")};
  switch (matcher_.decide(rank_, call_.value(), announcement.prepare()->request, outcome)) {
    case CallMatcher::Decision::join:
      return true;
    case CallMatcher::Decision::skip:
      passed_ = attempt;
      outbox_.push_back({{rules_.coordinator}, AbortRequest{attempt, out_of_step}});
      break;
    case CallMatcher::Decision::give_up:
      end({.stamp = stamp_, .fault = out_of_step});
      break;
  }
  return false;
}

void Participant::enter(Stamp stamp, Time now) {
  call_.reset();
  is_in_attempt_ = true;
  passed_ = stamp.attempt;
  stamp_ = stamp;
  phase_.reset();
  answered_yes_ = false;
  heartbeat_ = {.stamp = stamp};
  last_heartbeat_ = last_heard_ = last_tick_ = now;
}

void Participant::obey(const Order& order, Time /*now*/) {
  if (!is_in_attempt_ || order.stamp.attempt != stamp_.attempt) {
    return;
  }
  const bool opens_run = !phase_ && order.stamp.epoch >= stamp_.epoch &&
                         (order.prepare() != nullptr || order.phase() == Phase::recover_servers);
  const bool goes_on = order.phase() != Phase::prepare || order.prepare()->sends_untrained;
  if (opens_run || (phase_ && order.stamp == stamp_ && goes_on)) {
    heartbeat_ = {.stamp = order.stamp, .progress = heartbeat_.progress};
    stamp_ = order.stamp;
    phase_ = order.phase();
    next_ = order.next;
    answered_yes_ = false;
    instructions_.emplace_back(order);
  }
}

void Participant::obey(const Outcome& outcome, Time /*now*/) {
  // If a run starts over or fails before `prepare_workers`, a worker has had no order in it.
  const bool is_of_this_run =
      phase_ ? outcome.stamp == stamp_ : outcome.stamp.epoch >= stamp_.epoch;
  if (!is_in_attempt_ || outcome.stamp.attempt != stamp_.attempt || !is_of_this_run) {
    return;
  }
  if (outcome.is_final()) {
    end(outcome);
  } else {
    phase_.reset();
    answered_yes_ = false;
    instructions_.emplace_back(outcome);
  }
}

void Participant::obey(const LeaderHeartbeat& heartbeat, Time /*now*/) {
  if (is_in_attempt_ && heartbeat.stamp == stamp_ && heartbeat.is_probe) {
    heartbeat_.answers_probe = true;
    outbox_.push_back({{rules_.coordinator}, heartbeat_});
  }
}

void Participant::obey(const Evict& evict, Time /*now*/) {
  Fault fault = evict.fault;
  fault.kind = Fault::Kind::dropped;
  orphaned_by_ = fault;
  end({.stamp = stamp_, .fault = std::move(fault), .strands_transfers = true});
}

void Participant::obey(const Leave& leave, Time /*now*/) {
  orphaned_by_ = {
      Fault::Kind::lost, rules_.coordinator,
      leave.how == Departure::died
          ? text(coordinator_name_, ", which leads the update, has died or been replaced",
                 whereabouts(), "; restart the trainer")
          : text(coordinator_name_, " has left; make a new Broadcaster on every rank")};
  may_get_new_trainer_ = leave.how != Departure::on_purpose;
  if (is_engaged()) {
    give_up(*orphaned_by_);
  } else if (leave.how == Departure::died) {
    unreported_death_ = orphaned_by_;
  }
}

void Participant::end(Outcome outcome) {
  call_.reset();
  aborted_.reset();
  is_ping_due_ = false;
  if (channel_failure_) {
    orphaned_by_ = channel_failure_;
  }
  is_in_attempt_ = is_listening_ = false;
  instructions_.emplace_back(std::move(outcome));
}

void Participant::give_up(Fault fault) {
  if (call_) {
    if (matcher_.note_abandoned(*call_) && !orphaned_by_) {
      outbox_.push_back({{rules_.coordinator}, AbortRequest{*call_, fault}});
    }
    end({.stamp = stamp_, .fault = std::move(fault)});
    return;
  }
  outbox_.push_back({{rules_.coordinator}, AbortRequest{stamp_.attempt, fault}});
  // Once this rank has answered yes, the other ranks may already be in the next phase.
  const Phase phase = phase_.value_or(Phase::prepare);
  Phase reached = Phase::prepare;
  if (phase_ && next_) {
    reached = answered_yes_ ? *next_ : phase;
  }
  if (reached == Phase::resume && phase != Phase::resume) {
    fault.kind = Fault::Kind::in_doubt;
    fault.message += text("\nRank ", rank_,
                          " voted yes and never heard the decision, so its gate "
                          "stays closed until the next update.");
  }
  end({.stamp = stamp_,
       .reached = reached,
       .fault = std::move(fault),
       .strands_transfers =
           phase == Phase::connect || has_begun(reached, Phase::connect, rules_.mode)});
}

std::string Participant::whereabouts() const {
  return is_in_attempt_ && phase_ ? text(" while ", doing(*phase_)) : "";
}

}  // namespace weightcast::commit
