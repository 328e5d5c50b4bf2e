#include "commit/coordinator.hpp"

#include <algorithm>

#include "base/text.hpp"
#include "commit/guards.hpp"

namespace weightcast::commit {
namespace {

/// The failure detector scans every rank, so it runs at intervals and not after each message.
constexpr std::chrono::milliseconds kJudgementInterval{20};

}  // namespace

Coordinator::Coordinator(const Rules& rules, View first, std::vector<Outgoing>& outbox)
    : rules_(rules),
      outbox_(outbox),
      members_(std::move(first), rules.min_engines),
      detector_(rules, members_.view()),
      servers_(rules.servers) {}

void Coordinator::send_evictions() {
  for (auto& [ranks, fault] : members_.take_evictions()) {
    confirmed_.erase(ranks.front());
    outbox_.push_back({std::move(ranks), Evict{std::move(fault)}});
  }
}

std::optional<Version> Coordinator::version() const {
  return weights_ == Weights::whole ? std::optional(version_) : std::nullopt;
}

Attempt Coordinator::announce(Request request, Time now) {
  request_ = std::move(request);
  stamp_.attempt += request_.kind == CallKind::setup ? 0 : 1;
  course_ = {request_.kind, rules_.mode, !servers_.empty(), request_.resumes_servers};
  phase_ = Phase::prepare;
  stats_ = StatsCollector(now);
  last_heartbeat_ = now;
  are_workers_engaged_ = are_servers_touched_ = is_written_ = is_committed_ = false;
  sends_untrained_ = false;
  choose_engines();
  if (const std::optional<Diagnosis> departed = find_departed()) {
    members_.try_to_drop(*departed);
  }
  send_evictions();
  may_start_over_ = members_.may_drop_any();
  is_running_ = true;
  detector_.begin_attempt();
  begin_run(now);
  if (std::optional<Fault> fault = find_early_failure()) {
    fail({std::move(*fault)}, now);
  }
  handle_departures(now);
  return stamp_.attempt;
}

void Coordinator::choose_engines() {
  if (request_.is_catch_up) {
    course_.is_moot = !members_.has_provisional() || find_obstacle();
    if (!course_.is_moot) {
      members_.set_aside(membership::Tenure::confirmed);
    }
  } else if (members_.has_provisional() && (request_.subset || request_.kind == CallKind::check ||
                                            request_.kind == CallKind::resume_servers)) {
    members_.set_aside(membership::Tenure::provisional);
  }
}

void Coordinator::hear(int from, const Answer& answer, Time now) {
  aborted_early_.erase(from);  // the rank has gone on to a later call
  if (!is_running_ || answer.stamp != stamp_ || answer.phase != phase_ ||
      awaited_.erase(from) == 0) {
    return;
  }
  answers_.emplace(from, answer);
  detector_.hear_answer(from, now);
  stats_.add(from, answer, now);
  if (prepares(phase_) && !answer.fault) {
    confirmed_[from] = stamp_.epoch;
  }
  if (detector_.is_probing()) {
    return;
  }
  if (answer.fault && answer.fault->stalls_others() && uses_transport(phase_)) {
    detector_.start_probe(*answer.fault, now);
    tell_all(LeaderHeartbeat{.stamp = stamp_, .is_probe = true});
  } else if (awaited_.empty()) {
    advance(now);
  }
}

void Coordinator::hear(int from, const Heartbeat& heartbeat, Time now) {
  if (is_current(from, heartbeat.stamp.attempt) && heartbeat.stamp == stamp_) {
    detector_.hear(from, heartbeat, now);
  }
}

void Coordinator::hear(int from, const AbortRequest& abort, Time now) {
  const auto* early = std::get_if<Request>(&abort.call);
  if (early != nullptr ? is_running_ && *early == request_ && awaited_.contains(from)
                       : is_current(from, std::get<Attempt>(abort.call))) {
    act_on(judge_abort(from, abort.fault, now), now);
  } else if (early != nullptr && view().trains(from)) {
    aborted_early_.emplace(from, std::pair(*early, abort.fault));
  }
}

void Coordinator::hear(int from, const Ping& ping, Time now) {
  if (is_current(from, ping.attempt)) {
    detector_.hear_progress(from, now);
  }
  outbox_.push_back({{from}, ping});
}

void Coordinator::hear(int from, const Leave& leave, Time now) {
  members_.note_departure(from, leave.how);
  handle_departures(now);
}

void Coordinator::tick(Time now) {
  if (now - last_heartbeat_ >= rules_.heartbeat_interval()) {
    last_heartbeat_ = now;
    outbox_.push_back({ranks_where([&](int rank) {
                         return is_running_ ? is_engaged(rank) : view().trains(rank);
                       }),
                       LeaderHeartbeat{.stamp = stamp_}});
  }
  if (!is_running_ || failure_ || now < next_judgement_) {
    return;
  }
  next_judgement_ = now + kJudgementInterval;
  excuse_unasked_workers(now);
  if (std::optional<Diagnosis> diagnosis = detector_.judge(now)) {
    const std::optional<Diagnosis> refusal = find_refusal(answers_, members_);
    if (refusal && refusal->fault.message != diagnosis->fault.message) {
      diagnosis->fault.message += "\nAlso reported: " + refusal->fault.message;
    }
    act_on(std::move(*diagnosis), now);
  }
}

bool Coordinator::is_current(int from, Attempt attempt) const {
  return is_running_ && attempt == stamp_.attempt && detector_.monitors(from);
}

void Coordinator::begin_run(Time now) {
  stamp_.epoch = view().epoch;
  course_.reads = course_.reconnects = course_.shakes_hands = true;
  course_.is_moot |= request_.needs_engines() && view().count_engines() == 0;
  prepared_.clear();
  diverged_.clear();
  begin_phase(Phase::prepare, now);
}

void Coordinator::begin_phase(Phase phase, Time now) {
  phase_ = phase;
  are_workers_engaged_ |= phase == Phase::prepare_workers;
  are_servers_touched_ |= phase == Phase::pause_servers || phase == Phase::prepare_workers;
  is_committed_ |= phase == Phase::resume;
  if (phase == overwriting(rules_.mode)) {
    is_written_ = true;
    weights_ = request_.is_catch_up ? weights_ : Weights::torn;
  }
  const std::vector<int> ranks = ranks_where([&](int rank) { return has_part(rank, phase); });
  give_orders(ranks);
  answers_.clear();
  awaited_ = {ranks.begin(), ranks.end()};
  std::erase_if(awaited_, [&](int rank) { return !is_needed(rank); });

  // The work of the set-up and of together() has no deadline, and ServerPool times the servers.
  const bool is_untimed_work = phase == Phase::prepare && !request_.needs_engines();
  const bool is_for_servers = phase == Phase::pause_servers || phase > Phase::compare;
  detector_.begin_phase(phase, ranks_where([&](int rank) { return is_needed(rank); }), awaited_,
                        !is_untimed_work && !is_for_servers, now);
  stats_.begin_phase(phase, now);
}

/// Runs once every rank has answered. The update commits here, and nowhere else, when the next
/// phase is `resume`.
void Coordinator::advance(Time now) {
  if (failure_) {
    if (const std::optional<Diagnosis> another = find_refusal(answers_, members_)) {
      failure_->fault.value().message += "\nThen " + another->fault.message;
    }
    conclude(*std::exchange(failure_, std::nullopt), now);
    return;
  }
  if (handle_untrained(now)) {
    return;
  }
  if (std::optional<Diagnosis> diagnosis = find_objection()) {
    act_on(std::move(*diagnosis), now);
    return;
  }
  if (handle_divergence(now)) {
    return;
  }
  note_end_of_phase();
  const std::optional<Phase> next = course_.after(phase_);
  if (!next) {
    conclude(outcome_with(std::nullopt), now);
    return;
  }
  if (next == Phase::finish_servers) {
    // A server takes no further request until its workers have returned.
    release_workers(outcome_with(std::nullopt), now);
  }
  begin_phase(*next, now);
  handle_departures(now);
}

/// At this point no rank has done anything that it would have to undo. So the run keeps its stamp,
/// and the ranks keep their connection.
bool Coordinator::handle_untrained(Time now) {
  bool are_needed = false;
  for_each_reply<Prepared>(
      answers_, [&](int /*rank*/, const Prepared& reply) { are_needed |= reply.needs_untrained; });
  if (!are_needed || sends_untrained_ || !prepares(phase_) || find_refusal(answers_, members_)) {
    return false;
  }
  sends_untrained_ = true;
  begin_run(now);
  return true;
}

std::optional<Diagnosis> Coordinator::find_objection() {
  std::optional<Diagnosis> found = find_refusal(answers_, members_);
  if (found && (phase_ == Phase::prepare_workers || phase_ == Phase::pause)) {
    found->counts_as_loss = is_withdrawal(found->culprits.front(), found->fault);
  }
  if (!found && prepares(phase_)) {
    prepared_.insert(answers_.begin(), answers_.end());
    found = find_other_plan(prepared_, view(), rules_.coordinator);
    found = found ? found : find_mixed_bases(prepared_, view());
  }
  found = found ? found : find_damage(answers_, view());
  return found ? found : find_broken_ties(answers_, view());
}

bool Coordinator::handle_divergence(Time now) {
  const Divergence divergence = find_divergence(answers_);
  diverged_.insert(diverged_.end(), divergence.tensors.begin(), divergence.tensors.end());
  if (divergence.unpinned.empty()) {
    return false;
  }
  const auto [first, other] = divergence.ranks;
  Outcome interim = outcome_with(Fault{
      Fault::Kind::weights, other,
      text("the replicas on ", view().name(first), " and ", view().name(other),
           " differ, so from now on only the lowest rank sends what they share; each report's "
           "`diverged` names the tensors")});
  members_.pin(divergence.unpinned);
  start_over(std::move(interim), now);
  return true;
}

void Coordinator::choose_optional_phases() {
  course_.reads = course_.reconnects = course_.shakes_hands = false;
  for_each_reply<Prepared>(prepared_, [&](int /*rank*/, const Prepared& reply) {
    course_.reads |= reply.has_streams;
    course_.reconnects |= reply.is_disconnected;
    course_.shakes_hands |= reply.is_disconnected || reply.has_new_links;
  });
  delta_sizes_ = DeltaSizeTable(prepared_);
}

void Coordinator::note_end_of_phase() {
  const Phase last_write = course_.has_servers ? Phase::finish_servers : Phase::resume;
  if (prepares(phase_)) {
    choose_optional_phases();
  } else if (phase_ == last_write && request_.kind == CallKind::update && !request_.is_catch_up) {
    weights_ = Weights::whole;
    version_ = request_.version;
  }
}

void Coordinator::release_workers(Outcome outcome, Time now) {
  if (std::exchange(are_workers_engaged_, false)) {
    outcome.stats = stats_.total(view(), now);
    outcome.stats.spans.clear();
    outbox_.push_back(
        {ranks_where([&](int rank) { return !is_engaged(rank); }), std::move(outcome)});
  }
}

void Coordinator::conclude(Outcome outcome, Time now) {
  outcome.stats = stats_.total(view(), now);
  outcome.stats.diverged = std::move(diverged_);
  // Late engines are confirmed at the commit. If an update fails after that, all engines are marked
  // as torn. A catch-up that fails marks nothing, so its engines must stay provisional.
  if (is_committed_ && !(request_.is_catch_up && outcome.fault)) {
    members_.confirm_engines();
  }
  if (!outcome.fault && (request_.kind == CallKind::update || request_.kind == CallKind::gather)) {
    outcome.stats.dropped = members_.take_dropped();
    outcome.stats.joined = members_.take_joined();
    // A server that was dropped and has rejoined is not reported as dropped, or a router would
    // remove it by its number.
    std::erase_if(outcome.stats.dropped, [&](const membership::Drop& it) {
      return it.engine_number && servers_.contains(*it.engine_number) &&
             std::ranges::count(outcome.stats.joined, *it.engine_number) > 0;
    });
  }
  if (request_.kind == CallKind::gather) {
    for_each_reply<Prepared>(
        answers_, [&](int rank, const Prepared& reply) { outcome.results[rank] = reply.result; });
  }
  is_running_ = false;

  std::vector<int> others =
      ranks_where([&](int rank) { return rank != rules_.coordinator && is_engaged(rank); });
  members_.take_back();
  outcome.stats.engines = members_.count_confirmed();
  Outcome own = outcome;
  outcome.stats.spans.clear();
  std::erase_if(outcome.results, [&](const auto& it) { return it.first != rules_.coordinator; });
  outbox_.push_back({std::move(others), std::move(outcome)});
  outbox_.push_back({{rules_.coordinator}, std::move(own)});
}

Outcome Coordinator::outcome_with(const std::optional<Fault>& fault) const {
  // A connection whose set-up has failed is never used, whatever the ranks have answered.
  const bool is_idle = phase_ == Phase::transfer && awaited_.empty() && !detector_.is_probing();
  return {.stamp = stamp_,
          .reached = request_.kind == CallKind::update ? phase_ : Phase::prepare,
          .fault = fault,
          .strands_transfers = fault && uses_transport(phase_) && !is_idle};
}

void Coordinator::tell_all(Message message) {
  outbox_.push_back({ranks_where([&](int rank) { return is_engaged(rank); }), std::move(message)});
}

}  // namespace weightcast::commit
