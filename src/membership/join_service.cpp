#include "membership/join_service.hpp"

#include <algorithm>
#include <numeric>
#include <ranges>
#include <set>

#include "base/log.hpp"
#include "base/text.hpp"

namespace weightcast::membership {
namespace {

/// The error for a join whose time has run out.
Fault blame_absent(const std::vector<int>& ranks, std::ptrdiff_t missing_engines, int engines,
                   double waited) {
  std::vector<std::string> absent;
  std::ranges::transform(ranks, std::back_inserter(absent),
                         [](int rank) { return text("rank ", rank); });
  if (missing_engines > 0) {
    absent.push_back(text(missing_engines, " of ", engines, " engines"));
  }
  return {Fault::Kind::lost, ranks.empty() ? -1 : ranks.front(),
          text(abridged(absent), " did not join within ", waited,
               " s; check that every rank makes a Broadcaster")};
}

}  // namespace

void blame_server(Fault& fault, const std::string& name) {
  fault.message = text(name, ": ", fault.message);
  fault.kind = fault.kind == Fault::Kind::hook ? Fault::Kind::engine : fault.kind;
}

void JoinService::hear(int from, const Message& message) {
  if (failure_) {
    return;
  }
  if (const auto* request = std::get_if<JoinRequest>(&message)) {
    hear_request(from, *request);
  } else if (const auto* description = std::get_if<Description>(&message)) {
    hear_description(from, *description);
  } else if (const auto* abort = std::get_if<JoinAbort>(&message)) {
    hear_abort(from, *abort);
  }
  advance();
}

void JoinService::note_departure(int rank) {
  if (!is_formed_ && !failure_ && rank < config_.required) {
    reject_all({Fault::Kind::lost, rank,
                text("rank ", rank, " has left or died before all had made their Broadcasters; ",
                     "see its log, and start the job again")});
  }
  forget(rank);
}

std::vector<View> JoinService::waiting_engines() const {
  std::vector<View> engines;
  for (const std::vector<ApplicantId>& ranks : described_engines()) {
    engines.push_back(view_of(ranks));
  }
  return engines;
}

bool JoinService::is_waiting(const View& engine) const {
  return std::ranges::all_of(engine.ranks(), [&](int rank) { return progress_.contains(rank); });
}

bool JoinService::take(const View& engine) {
  if (!is_waiting(engine)) {
    return false;
  }
  std::ranges::for_each(engine.ranks(), [&](int rank) { forget(rank); });
  return true;
}

std::vector<int> JoinService::waiting_ranks() const {
  const auto ranks = std::views::keys(progress_);
  return {ranks.begin(), ranks.end()};
}

void JoinService::hear_request(int from, const JoinRequest& request) {
  if (!progress_.emplace(from, Progress{request.offers}).second) {
    return;
  }
  applicants_[from] = request.member;
  if (request.fault) {
    note_fault(from, *request.fault);
  } else if (from >= config_.required && request.offers) {
    note_fault(from, {Fault::Kind::usage, from,
                      text("rank ", from, " joined an elastic World as an engine, which may come ",
                           "and go; give it no Trainer")});
  } else if (from >= config_.required) {
    for (const auto& [rank, reason] : find_displaced(applicants_, from)) {
      reject(static_cast<int>(rank), {Fault::Kind::dropped, from, reason});
    }
  }
  if (job_config_ && progress_.contains(from)) {
    outbox_.push_back({{from}, *job_config_});
  }
}

void JoinService::hear_description(int from, const Description& description) {
  const auto found = progress_.find(from);
  if (found == progress_.end() || !job_config_ || std::exchange(found->second.is_described, true)) {
    return;
  }
  const Seat seat = applicants_.at(from).seat;
  applicants_.at(from) = description.member;
  applicants_.at(from).seat = seat;
  found->second.wants = description.wants;
  if (description.fault) {
    note_fault(from, *description.fault);
  } else if (is_formed_) {
    outbox_.push_back({{from}, Accepted{transport_}});
  }
}

void JoinService::hear_abort(int from, const JoinAbort& abort) {
  if (abort.fault && !is_formed_ && from < config_.required) {
    reject_all(*abort.fault);
  } else if (abort.fault) {
    forget(from);
  } else if (!is_formed_) {
    const auto missing_engines =
        job_config_ ? config_.engines - std::ssize(described_engines()) : 0;
    const Fault fault = blame_absent(find_absent(), missing_engines, config_.engines, abort.waited);
    is_initial(from) ? reject_all(fault) : reject(from, fault);
  }
}

/// An initial rank's fault waits for the other ranks' answers, so that all get the same error.
void JoinService::note_fault(int rank, const Fault& fault) {
  if (is_initial(rank)) {
    Fault& noted = progress_.at(rank).fault.emplace(fault);
    if (const auto engine = applicants_.at(rank).seat.engine;
        engine && config_.servers.contains(*engine)) {
      blame_server(noted, config_.servers.at(*engine));
    }
  } else {
    reject(rank, fault);
  }
}

void JoinService::advance() {
  if (is_formed_ || failure_ || !find_absent().empty()) {
    return;
  }
  const Fault* first = nullptr;
  for (const auto& [rank, progress] : progress_) {
    // The fault whose kind is declared first is the likeliest cause, since the later kinds tend to
    // follow from another rank's fault.
    if (progress.fault && (first == nullptr || progress.fault->kind < first->kind)) {
      first = &*progress.fault;
    }
  }
  if (first != nullptr) {
    reject_all(*first);
    return;
  }
  try {
    job_config_ ? form() : configure();
  } catch (const std::exception&) {
    reject_all(current_fault(0, "forming the job"));
  }
}

void JoinService::configure() {
  JobConfig config{.settings = config_.settings};
  std::set<Bytes> seen;
  for (const auto& [rank, progress] : progress_) {
    if (progress.offers && seen.empty()) {
      config.coordinator = rank;
      config.coordinator_name = text("rank ", rank, " on ", applicants_.at(rank).host);
    }
    if (progress.offers && seen.insert(*progress.offers).second) {
      config.offers.push_back(*progress.offers);
    }
  }
  if (seen.empty()) {
    throw PlanError("no rank is a trainer; give at least one Broadcaster a Trainer");
  }
  job_config_ = config;
  outbox_.push_back({waiting_ranks(), std::move(config)});
}

void JoinService::form() {
  std::vector<std::vector<ApplicantId>> engines = described_engines();
  if (std::ssize(engines) < config_.engines) {
    return;
  }
  std::vector<ApplicantId> initial(config_.required);
  std::iota(initial.begin(), initial.end(), 0);
  std::ranges::sort(engines);  // by rank, so that the engines that came first are initial
  engines.resize(config_.engines);
  std::ranges::copy(std::views::join(engines), std::back_inserter(initial));
  View view = view_of(initial);
  config_.settle(view);

  is_formed_ = true;
  transport_ = job_config_.value().transport = view.transport;
  take(view);
  const int coordinator = job_config_.value().coordinator;
  std::vector<int> others = view.ranks();
  std::erase(others, coordinator);
  std::vector<int> surplus = waiting_ranks();
  std::erase_if(surplus, [&](int rank) { return !progress_.at(rank).is_described; });
  outbox_.push_back({{coordinator}, Accepted{transport_, true, pack_view(view)}});
  outbox_.push_back({std::move(others), Accepted{transport_, true}});
  outbox_.push_back({std::move(surplus), Accepted{transport_}});
}

std::vector<int> JoinService::find_absent() const {
  std::vector<int> absent;
  for (int rank = 0; rank < config_.required; ++rank) {
    const auto found = progress_.find(rank);
    if (found == progress_.end() || (job_config_ && !found->second.is_described)) {
      absent.push_back(rank);
    }
  }
  return absent;
}

std::vector<std::vector<ApplicantId>> JoinService::described_engines() const {
  Applicants described;
  for (auto it = progress_.lower_bound(config_.required); it != progress_.end(); ++it) {
    if (it->second.is_described) {
      described[it->first].seat = applicants_.at(it->first).seat;
    }
  }
  return complete_engines(described);
}

View JoinService::view_of(const std::vector<ApplicantId>& ranks) const {
  View view;
  for (const ApplicantId id : ranks) {
    const int rank = static_cast<int>(id);
    view.add(rank, applicants_.at(id), progress_.at(rank).offers, progress_.at(rank).wants);
  }
  return view;
}

void JoinService::forget(int rank) {
  applicants_.erase(rank);
  progress_.erase(rank);
}

void JoinService::reject(int rank, const Fault& fault) {
  log::warn(text("rank ", rank, " cannot join: ", fault.message));
  outbox_.push_back({{rank}, Rejected{fault, /*is_alone=*/true}});
  forget(rank);
}

void JoinService::reject_all(const Fault& fault) {
  std::vector<int> ranks(config_.size);
  std::iota(ranks.begin(), ranks.end(), 0);
  std::ranges::copy_if(waiting_ranks(), std::back_inserter(ranks),
                       [&](int rank) { return rank >= config_.size; });
  outbox_.push_back({std::move(ranks), Rejected{fault}});
  failure_ = fault;
}

}  // namespace weightcast::membership
