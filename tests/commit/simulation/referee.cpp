#include "commit/simulation/referee.hpp"

#include <algorithm>
#include <sstream>
#include <utility>

#include "commit/simulation/rank.hpp"

namespace weightcast::commit::simulation {
namespace {

std::ostream& operator<<(std::ostream& out, const Stamp& stamp) {
  return out << "attempt " << stamp.attempt << ", epoch " << stamp.epoch;
}

std::string describe(const Message& message) {
  std::ostringstream out;
  if (const auto* answer = std::get_if<Answer>(&message)) {
    out << (answer->fault ? "no" : "yes") << " to " << doing(answer->phase) << " in "
        << answer->stamp;
  } else if (const auto* order = std::get_if<Order>(&message)) {
    out << "the order for " << doing(order->phase) << " in " << order->stamp;
  } else if (const auto* withdrawal = std::get_if<AbortRequest>(&message)) {
    out << "a withdrawal: " << withdrawal->fault.message;
  } else if (const auto* dismissal = std::get_if<Evict>(&message)) {
    out << "a dismissal: " << dismissal->fault.message;
  } else if (const auto* pulse = std::get_if<LeaderHeartbeat>(&message)) {
    out << (pulse->is_probe ? "a roll call" : "");
  }
  return std::move(out).str();
}

}  // namespace

void Referee::see_begin(const Rank& rank, Attempt attempt) {
  scene_.note(rank.id(), "begins attempt ", attempt);
  open(rank, attempt);
  if (rank.id() == scene_.rules.coordinator) {
    for (auto& [other, file] : files_) {
      file.silent = {};
    }
  }
}

void Referee::see_sent(Rank& rank, const Letter& letter) {
  const Mode mode = scene_.rules.mode;
  if (Coordinator* coordinator = rank.participant.coordinator();
      coordinator != nullptr && coordinator->membership().team().epoch != team_.epoch) {
    team_ = coordinator->membership().team();
  }
  if (const auto* order = std::get_if<Order>(&letter.message)) {
    see_ordered(*order);
  } else if (const auto* outcome = std::get_if<Outcome>(&letter.message)) {
    position_ = outcome->starts_over ? position_ : std::nullopt;
  } else if (const auto* answer = std::get_if<Answer>(&letter.message)) {
    files_[rank.id()].has_voted = !answer->fault && after(answer->phase, mode) == Phase::resume;
  }
}

void Referee::see_ordered(const Order& order) {
  position_ = {order.stamp, order.phase, scene_.now};
  standstill_ = {};
  const Request& request = scene_.requests.at(order.stamp.attempt - 1);
  if (order.phase != Phase::resume || commits_.contains(request.version)) {
    return;
  }
  const Writes writes = writes_of(request);
  Weights weights = commits_.rbegin()->second.weights;
  for (std::size_t parameter = 0; parameter < kParameters; ++parameter) {
    weights[parameter] = writes[parameter] ? request.version : weights[parameter];
  }
  commits_[request.version] = {weights, team_};
  scene_.note(scene_.rules.coordinator, "commits version ", request.version);
}

void Referee::see_heard(int rank, int from, const Message& message) {
  if (const std::string words = scene_.history ? describe(message) : ""; !words.empty()) {
    scene_.note(rank, "hears from rank ", from, " ", words);
  }
  if (from == scene_.rules.coordinator) {
    files_[rank].waited = {};
  }
  if (rank != scene_.rules.coordinator) {
    return;
  }
  File& sender = files_[from];
  sender.silent = {};
  const auto* heartbeat = std::get_if<Heartbeat>(&message);
  if (heartbeat != nullptr
          ? std::exchange(sender.progress, heartbeat->progress) != heartbeat->progress
          : !std::holds_alternative<LeaderHeartbeat>(message)) {
    standstill_ = {};
  }
}

void Referee::see_order(const Rank& rank, const Order& order) {
  File& file = files_[rank.id()];
  if (!file.open && !rank.mate.is_trainer) {
    open(rank, order.stamp.attempt);
  }
  require(file.open == order.stamp.attempt, "rank ", rank.id(), " got an order of attempt ",
          order.stamp.attempt, ", which it is not in");
}

void Referee::open(const Rank& rank, Attempt attempt) {
  File& file = files_[rank.id()];
  require(!file.open && attempt > file.closed, "rank ", rank.id(), " began attempt ", attempt,
          " out of turn");
  file.open = attempt;
  file.version_before = rank.engine ? rank.engine->version : std::nullopt;
  file.has_voted = false;
  file.waited = {};
}

void Referee::see_outcome(const Rank& rank, const Outcome& outcome) {
  scene_.note(rank.id(), outcome.starts_over ? "starts over: " : "ends: ",
              outcome.fault ? std::string_view(outcome.fault->message) : "success");
  File& file = files_[rank.id()];
  // Between attempts, a rank can still learn that it is out of the job.
  require(file.open ? file.open == outcome.stamp.attempt : rank.participant.orphaned(), "rank ",
          rank.id(), " got a second outcome of attempt ", outcome.stamp.attempt);
  if (!file.open) {
    return;
  }
  if (rank.engine) {
    check_gate(rank, outcome);
  }
  if (!outcome.starts_over) {
    file.closed = *std::exchange(file.open, {});
  }
}

void Referee::check_gate(const Rank& rank, const Outcome& outcome) {
  const File& file = files_[rank.id()];
  const Request& request = scene_.requests.at(outcome.stamp.attempt - 1);
  const bool is_update = request.kind == Request::Kind::update;
  if (!outcome.fault) {
    require(rank.serves() == (is_update ? request.version : file.version_before), "rank ",
            rank.id(), " does not serve after a success");
  } else if (outcome.fault->kind == Fault::Kind::dropped) {
    require(!rank.serves(), "rank ", rank.id(), " serves after it was dropped");
  } else if (outcome.fault->kind == Fault::Kind::in_doubt) {
    require(file.has_voted && !rank.serves(), "rank ", rank.id(),
            " is in doubt, so it must have voted, and be shut");
  } else if (const auto commit = commits_.find(request.version);
             commit != commits_.end() && commit->second.team.has(rank.id())) {
    require(rank.serves() == request.version, "rank ", rank.id(),
            " is not in doubt, yet missed the commit");
  } else if (!is_update || scene_.rules.mode == Mode::staged) {
    require(rank.serves() == file.version_before, "rank ", rank.id(),
            " stopped serving, though nothing was committed");
  }
}

void Referee::see_step(const Rank& rank) {
  check_weights(rank);
  std::vector<Version>& versions = step_versions_[rank.mate.engine.value()];
  const std::uint64_t step = rank.engine->steps;
  versions.resize(std::max(versions.size(), step + 1), rank.serves().value());
  require(versions[step] == rank.serves(), "the ranks of engine ", *rank.mate.engine, " ran step ",
          step, " on different versions");
}

void Referee::inspect(const Rank& rank) {
  check_weights(rank);
  if (rank.participant.engaged()) {
    check_deadlines(rank);
  }
}

void Referee::check_weights(const Rank& rank) const {
  const std::optional<Version> version = rank.serves();
  if (!version) {
    return;
  }
  const auto commit = commits_.find(*version);
  require(commit != commits_.end() && commit->second.weights == rank.engine->weights, "rank ",
          rank.id(), " serves a torn version ", *version);
  const auto& [latest, committed] = *commits_.rbegin();
  require(version == latest || !committed.team.has(rank.id()), "rank ", rank.id(),
          " serves version ", *version, ", but its epoch has committed ", latest);
}

void Referee::check_deadlines(const Rank& rank) {
  require((files_[rank.id()].waited += kTick) <= kDeadline, "rank ", rank.id(),
          " waits for the coordinator past the deadline");
  if (rank.id() != scene_.rules.coordinator || !position_) {
    return;
  }
  const bool is_errand =
      scene_.requests.at(position_->stamp.attempt - 1).kind == Request::Kind::errand;
  require(is_errand || (standstill_ += kTick) <= kDeadline,
          "the coordinator waits for progress past the deadline");
  for (const auto& [other, mate] : team_.mates) {
    require((is_errand && !mate.is_trainer) || (files_[other].silent += kTick) <= kDeadline,
            "the coordinator waits for rank ", other, " past the deadline");
  }
}

}  // namespace weightcast::commit::simulation
