#include "commit/coordinator.hpp"

#include <algorithm>
#include <utility>

#include "base/text.hpp"
#include "commit/guards.hpp"

namespace weightcast::commit {

Coordinator::Coordinator(const Rules& rules, Team team, std::vector<Letter>& outbox)
    : rules_(rules),
      outbox_(outbox),
      membership_(rules, std::move(team), outbox),
      detector_(rules, membership_.team()) {}

void Coordinator::announce(Attempt attempt, Request request, Time now) {
  request_ = std::move(request);
  stamp_.attempt = attempt;
  stats_ = StatsCollector(now);
  last_pulse_ = now;
  if (const auto departed = membership_.find_departed(Phase::prepare, is_among_trainers())) {
    membership_.try_to_drop(*departed);
  }
  may_start_over_ = !is_among_trainers() && membership_.may_drop_any();
  detector_.begin(participants(), request_.kind != Request::Kind::errand, now);
  running_ = true;
  begin_run(now);

  if (auto doom = doomed_.extract(attempt)) {
    conclude(std::move(doom.mapped()), now);
  }
  mind_departures(now);
}

void Coordinator::hear(int from, const Answer& answer, Time now) {
  if (!is_current(from, answer.stamp) || answer.phase != phase_ ||
      !answers_.emplace(from, answer).second) {
    return;
  }
  detector_.hear_answer(from, now);
  stats_.add(from, answer, now);
  if (phase_ == Phase::prepare && !answer.fault) {
    membership_.confirm(from);
  }
  if (detector_.is_probing()) {
    return;
  }
  if (answer.fault && answer.fault->stalls_others() && uses_transport(phase_)) {
    detector_.start_probe(*answer.fault, now);
    tell_all(LeaderHeartbeat{.stamp = stamp_, .is_probe = true});
  } else if (answers_.size() == awaited_) {
    advance(now);
  }
}

void Coordinator::hear(int from, const Heartbeat& heartbeat, Time now) {
  if (is_current(from, heartbeat.stamp)) {
    detector_.hear(from, heartbeat, now);
  }
}

void Coordinator::hear(int from, const AbortRequest& withdrawal, Time now) {
  if (!team().has(from)) {
    return;
  }
  if (withdrawal.attempt > stamp_.attempt) {
    doomed_.emplace(withdrawal.attempt, withdrawal.fault);
  } else if (running_ && withdrawal.attempt == stamp_.attempt && takes_part(from)) {
    act_on(judge_withdrawal(from, withdrawal.fault, now), now);
  }
}

void Coordinator::hear(int from, const Leave& farewell, Time now) {
  membership_.note_departure(from, farewell.on_purpose ? Departure::on_purpose : Departure::closed);
  mind_departures(now);
}

void Coordinator::hear_of_death(int rank, Time now) {
  membership_.note_departure(rank, Departure::died);
  mind_departures(now);
}

void Coordinator::tick(Time now) {
  if (!running_) {
    return;
  }
  if (std::optional<Diagnosis> diagnosis = detector_.judge(now)) {
    const std::optional<Diagnosis> refusal = find_refusal(answers_, membership_);
    if (refusal && refusal->fault.message != diagnosis->fault.message) {
      diagnosis->fault.message += "\nAlso reported: " + refusal->fault.message;
    }
    act_on(std::move(*diagnosis), now);
  } else if (now - last_pulse_ >= rules_.heartbeat_interval()) {
    last_pulse_ = now;
    tell_all(LeaderHeartbeat{.stamp = stamp_});
  }
}

bool Coordinator::takes_part(int rank) const {
  return is_among_trainers() ? team().trains(rank) : team().has(rank);
}

std::vector<int> Coordinator::participants() const {
  std::vector<int> ranks = team().ranks();
  std::erase_if(ranks, [&](int rank) { return !takes_part(rank); });
  return ranks;
}

bool Coordinator::is_current(int from, Stamp stamp) const {
  return running_ && stamp == stamp_ && takes_part(from);
}

void Coordinator::begin_run(Time now) {
  stamp_.epoch = team().epoch;
  optional_ = {};
  answers_.clear();
  invitations_.clear();
  diverged_.clear();
  give_order(Phase::prepare, now);
}

void Coordinator::give_order(Phase phase, Time now) {
  std::map<int, std::uint64_t> steps;  // the highest count in each engine
  for (const auto& [rank, answer] : answers_) {
    std::uint64_t& highest = steps[team().mates.at(rank).engine.value_or(rank)];
    highest = std::max(highest, answer.steps);
  }
  phase_ = phase;
  const std::vector<int> ranks = participants();
  for (const int rank : ranks) {
    outbox_.emplace_back(rank, order_for(rank, steps));
  }
  awaited_ = ranks.size();
  answers_.clear();
  detector_.begin_phase(phase, now);
  stats_.begin_phase(phase, now);
}

Order Coordinator::order_for(int rank, const std::map<int, std::uint64_t>& steps) const {
  const Mate& mate = team().mates.at(rank);
  Order order{
      .stamp = stamp_, .phase = phase_, .may_start_over = may_start_over_, .optional = optional_};
  if (phase_ == Phase::transfer) {
    order.lengths = delta_sizes_.lengths_for(rank);
  }
  if (phase_ == Phase::prepare) {
    order.request = request_;
    order.charter = membership_.charter_for(rank);
  } else if (phase_ == Phase::pause) {
    order.steps = steps.at(mate.engine.value_or(rank));
  } else if (phase_ == Phase::connect) {
    order.unique_id = invitations_.at(rules_.coordinator).unique_id;
    for (const auto& [other, answer] : invitations_) {
      if (!answer.payload.empty() && team().mates.at(other).host == mate.host) {
        order.addresses[other] = answer.payload;
      }
    }
  } else if (phase_ == Phase::compare && rank == rules_.coordinator) {
    for (const auto& [other, answer] : answers_) {
      order.digests[other] = answer.payload;
    }
  }
  return order;
}

/// Every rank has answered. Ordering `resume` from here is the commit, and the only one.
void Coordinator::advance(Time now) {
  if (std::optional<Diagnosis> diagnosis = find_objection()) {
    act_on(std::move(*diagnosis), now);
    return;
  }
  if (mind_replicas(now)) {
    return;
  }
  if (phase_ == Phase::prepare) {
    const auto any = [&](bool Answer::* flag) {
      return std::ranges::any_of(answers_, [&](const auto& it) { return it.second.*flag; });
    };
    const bool reconnect = any(&Answer::disconnected);
    optional_ = {.read = any(&Answer::has_streams),
                 .reconnect = reconnect,
                 .handshake = reconnect || any(&Answer::has_new_links)};
    delta_sizes_ = DeltaSizeTable(answers_);
  } else if (phase_ == Phase::invite) {
    invitations_ = answers_;
  }
  const Phase next = next_phase();
  if (next == phase_ || (is_among_trainers() && next != Phase::read)) {
    conclude(std::nullopt, now);
  } else {
    give_order(next, now);
  }
}

std::optional<Diagnosis> Coordinator::find_objection() const {
  for (std::optional<Diagnosis> diagnosis :
       {find_refusal(answers_, membership_), find_other_plan(answers_, team(), rules_.coordinator),
        find_mixed_bases(answers_, team()), find_damage(answers_, team()),
        find_broken_ties(answers_, team())}) {
    if (diagnosis) {
      return diagnosis;
    }
  }
  return std::nullopt;
}

bool Coordinator::mind_replicas(Time now) {
  const Divergence divergence = find_divergence(answers_);
  diverged_.insert(diverged_.end(), divergence.tensors.begin(), divergence.tensors.end());
  if (divergence.unpinned.empty()) {
    return false;
  }
  const auto [first, other] = divergence.ranks;
  Outcome interim = outcome_with(Fault{
      Fault::Kind::weights, other,
      text("the replicas on ", team().name(first), " and ", team().name(other),
           " differ, so from now on only the lowest rank sends what they share; each report's "
           "`diverged` names the tensors")});
  membership_.pin(divergence.unpinned);
  start_over(std::move(interim), now);
  return true;
}

void Coordinator::start_over(Outcome interim, Time now) {
  interim.starts_over = true;
  tell_all(interim);
  begin_run(now);
}

Phase Coordinator::next_phase() const {
  return request_.kind == Request::Kind::check ? Phase::compare
                                               : after(phase_, rules_.mode, optional_);
}

/// A rank that was cut off gives up on the coordinator at about the time when it would be dropped,
/// and which comes first must not matter. With the coordinator as culprit, nobody is dropped.
Diagnosis Coordinator::judge_withdrawal(int from, const Fault& fault, Time now) const {
  if (fault.rank == rules_.coordinator) {
    if (detector_.was_away(rules_.coordinator, now)) {
      return {fault, {rules_.coordinator}};
    }
    if (detector_.was_away(from, now)) {
      return detector_.blame_those_away(now).value_or(Diagnosis());
    }
  }
  return {fault, {membership_.is_on_probation(from) ? from : rules_.coordinator}};
}

void Coordinator::mind_departures(Time now) {
  if (std::optional<Diagnosis> diagnosis = membership_.find_departed(phase_, is_among_trainers());
      diagnosis && running_) {
    act_on(std::move(*diagnosis), now);
  }
}

void Coordinator::act_on(Diagnosis diagnosis, Time now) {
  const bool is_committed = phase_ == Phase::resume;
  const bool has_sources = may_start_over_ || phase_ == Phase::prepare;
  Outcome interim = outcome_with(diagnosis.fault);
  if (is_among_trainers() || !(is_committed || has_sources) ||
      !membership_.try_to_drop(diagnosis)) {
    conclude(std::move(diagnosis.fault), now);
    return;
  }
  detector_.forget_dropped();
  if (!is_committed) {
    start_over(std::move(interim), now);
    return;
  }
  // The others hold the new version already, and hear of the new epoch with the next attempt.
  std::erase_if(answers_, [&](const auto& it) { return !team().has(it.first); });
  awaited_ = team().mates.size();
  if (answers_.size() == awaited_) {
    advance(now);
  }
}

void Coordinator::conclude(std::optional<Fault> fault, Time now) {
  Outcome outcome = outcome_with(std::move(fault));
  outcome.stats = stats_.close(team(), now);
  outcome.stats.diverged = std::move(diverged_);
  if (phase_ == Phase::resume) {
    membership_.end_probation();
    if (!outcome.fault) {
      membership_.report_changes(outcome.stats);
    }
  }
  running_ = false;

  auto spans = std::exchange(outcome.stats.spans, {});
  for (const int rank : participants()) {
    if (rank != rules_.coordinator) {
      outbox_.emplace_back(rank, outcome);
    }
  }
  outcome.stats.spans = std::move(spans);
  outbox_.emplace_back(rules_.coordinator, std::move(outcome));
}

Outcome Coordinator::outcome_with(std::optional<Fault> fault) const {
  // A connection whose set-up has failed is never used, whatever the ranks have answered.
  const bool wire_is_clear =
      phase_ == Phase::transfer && answers_.size() == awaited_ && !detector_.is_probing();
  return {.stamp = stamp_,
          .reached = phase_,
          .fault = std::move(fault),
          .strands_transfers = uses_transport(phase_) && !wire_is_clear};
}

void Coordinator::tell_all(const Message& message) {
  for (const int rank : participants()) {
    outbox_.emplace_back(rank, message);
  }
}

}  // namespace weightcast::commit
