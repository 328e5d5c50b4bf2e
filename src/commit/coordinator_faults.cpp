// The part of the coordinator that decides what a fault leads to: a refusal before the call begins,
// dropping an engine, starting over, or the end of the attempt.
#include <algorithm>

#include "base/text.hpp"
#include "commit/coordinator.hpp"
#include "membership/join_service.hpp"

namespace weightcast::commit {

std::optional<Fault> Coordinator::find_early_failure() {
  for (auto& [rank, aborted] : std::exchange(aborted_early_, {})) {
    if (auto& [call, fault] = aborted; call == request_) {
      return std::move(fault);
    }
  }
  return find_obstacle();
}

std::optional<Fault> Coordinator::find_obstacle() const {
  const bool catches_up = request_.is_catch_up && members_.has_provisional();
  if ((catches_up || request_.kind == CallKind::resume_servers) && weights_ != Weights::whole) {
    return Fault{
        Fault::Kind::engine, rules_.coordinator,
        text(weights_ == Weights::torn ? "the last update failed part-way; update again before "
                                       : "what the engines hold is unknown; update them before ",
             catches_up ? "catching any up" : "resuming")};
  }
  const auto has_both_roles = [](const auto& it) { return it.second.offers && it.second.wants; };
  if (catches_up && std::ranges::any_of(view().members, has_both_roles)) {
    return Fault{Fault::Kind::usage, rules_.coordinator,
                 "catch_up() cannot leave out an engine that is in the trainer's ranks; a late "
                 "engine joins with the next full update"};
  }
  const int least = rules_.min_engines.value_or(1);
  if (request_.needs_engines() && !request_.is_catch_up && view().count_engines() < least) {
    return Fault{Fault::Kind::engine, rules_.coordinator,
                 text("the job has ", view().count_engines(), " engines left, and needs ", least,
                      "; an engine that joined late counts only after its first full update")};
  }
  return std::nullopt;
}

void Coordinator::hear_server_failures(const std::vector<ServerFailure>& failures, Time now) {
  Diagnosis diagnosis{.fault = {Fault::Kind::engine, rules_.coordinator, ""},
                      .counts_as_loss = true};
  for (const ServerFailure& failure : failures) {
    if (const std::optional<int> engine = view().find_engine(failure.engine)) {
      diagnosis.fault.message += (diagnosis.culprits.empty() ? "" : "\n") + failure.message;
      diagnosis.culprits.push_back(*engine);
      diagnosis.counts_as_loss &= failure.may_drop;
    }
  }
  if (!is_running_ || diagnosis.culprits.empty()) {
    return;
  }
  // A server's request also fails if its workers have given up on a coordinator that was frozen.
  diagnosis.counts_as_loss &= !detector_.was_away(rules_.coordinator, now);
  if (const auto left = view().count_engines() - std::ssize(diagnosis.culprits);
      left < rules_.min_engines && !request_.is_catch_up) {
    diagnosis.fault.message += text("\nThat would leave ", left, " engines, and min_engines is ",
                                    rules_.min_engines.value_or(0), ".");
  }
  act_on(std::move(diagnosis), now);
}

/// Workers speak only once their server has been asked to receive, and the coordinator's rank says
/// that it has asked by answering `prepare_workers`.
void Coordinator::excuse_unasked_workers(Time now) {
  if (!has_begun(phase_, Phase::prepare_workers, rules_.mode) ||
      (phase_ == Phase::prepare_workers && awaited_.contains(rules_.coordinator))) {
    for (const auto& [rank, member] : view().members) {
      if (is_worker(member) && detector_.monitors(rank)) {
        detector_.excuse_silence(rank, now);
      }
    }
  }
}

/// A rank that was cut off gives up on the coordinator at about the time when the coordinator would
/// drop it, so both orders of events must lead to the same verdict. To drop nobody, the verdict
/// names the coordinator as the culprit.
Diagnosis Coordinator::judge_abort(int from, const Fault& fault, Time now) const {
  if (fault.rank == rules_.coordinator) {
    if (detector_.was_away(rules_.coordinator, now)) {
      return {fault, {rules_.coordinator}};
    }
    if (detector_.was_away(from, now)) {
      return detector_.blame_those_away(now).value_or(Diagnosis());
    }
  }
  if (is_withdrawal(from, fault)) {
    return {fault, {from}, /*counts_as_loss=*/true};
  }
  return {fault, {members_.is_provisional(from) ? from : rules_.coordinator}};
}

bool Coordinator::is_withdrawal(int rank, const Fault& fault) const {
  return fault.kind == Fault::Kind::engine && is_worker(view().members.at(rank));
}

/// A server's workers count only once they are engaged. The requests to the server come before
/// that, and their errors explain better why the workers have gone.
std::optional<Diagnosis> Coordinator::find_departed() const {
  Diagnosis diagnosis;
  std::vector<std::string> news;
  for (const auto& [rank, how] : members_.departed()) {
    if (view().has(rank) && is_needed(rank)) {
      diagnosis.culprits.push_back(rank);
      news.push_back(view().name(rank) + (how == Departure::died ? " has died" : " has left"));
    }
  }
  if (news.empty()) {
    return std::nullopt;
  }
  diagnosis.fault = {Fault::Kind::lost, diagnosis.culprits.front(),
                     text(abridged(news), ", which was noticed while ", doing(phase_))};
  return diagnosis;
}

void Coordinator::handle_departures(Time now) {
  if (std::optional<Diagnosis> diagnosis = find_departed(); diagnosis && is_running_) {
    act_on(std::move(*diagnosis), now);
  }
}

void Coordinator::act_on(Diagnosis diagnosis, Time now) {
  if (failure_) {
    return;  // the attempt has failed already, and ends once the servers have recovered
  }
  // Dropping an engine before the transfer has ended means starting over, for which the trainer
  // must still have its source tensors.
  const bool is_delivered = has_begun(phase_, Phase::transfer, rules_.mode) &&
                            phase_ != Phase::transfer && phase_ != Phase::compare;
  const bool has_sources = may_start_over_ || phase_ == Phase::prepare;
  const bool may_drop = request_.kind != CallKind::together && (is_delivered || has_sources);
  Outcome interim = outcome_with(diagnosis.fault);
  if (!may_drop || !members_.try_to_drop(diagnosis)) {
    fail(std::move(diagnosis), now);
    return;
  }
  send_evictions();
  detector_.forget_dropped();
  // A catch-up may drop its last engine. It then starts over, and has nothing to do.
  if (!is_delivered || (!is_committed_ && view().count_engines() == 0)) {
    start_over(std::move(interim), now);
    return;
  }
  // The others have received the new version, and hear of the new epoch with the next attempt.
  std::erase_if(answers_, [&](const auto& it) { return !view().has(it.first); });
  std::erase_if(awaited_, [&](int rank) { return !view().has(rank); });
  if (awaited_.empty()) {
    advance(now);
  }
}

void Coordinator::start_over(Outcome interim, Time now) {
  interim.then = Outcome::Then::start_over;
  tell_all(std::move(interim));
  begin_run(now);
}

void Coordinator::fail(Diagnosis diagnosis, Time now) {
  Fault& fault = diagnosis.fault;
  const std::optional<int> number =
      view().has(fault.rank) ? view().members.at(fault.rank).engine_number : std::nullopt;
  if (number && servers_.contains(*number)) {
    membership::blame_server(fault, servers_.at(*number));
  }
  Outcome outcome = outcome_with(fault);
  if (fault.kind == Fault::Kind::lost) {
    outcome.silent = diagnosis.culprits;
  }
  if (!are_servers_touched_ || phase_ == Phase::resume_servers) {
    conclude(std::move(outcome), now);
    return;
  }
  release_workers(outcome, now);
  failure_ = outcome;
  outcome.then = Outcome::Then::recover_servers;
  tell_all(std::move(outcome));
  begin_phase(Phase::recover_servers, now);
}

}  // namespace weightcast::commit
