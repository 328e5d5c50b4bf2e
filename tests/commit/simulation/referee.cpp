#include "commit/simulation/referee.hpp"

#include <algorithm>
#include <utility>

#include "commit/simulation/rank.hpp"

namespace weightcast::commit::simulation {
namespace {

std::string in_words(const Stamp& stamp) {
  return text(" in attempt ", stamp.attempt, ", epoch ", stamp.epoch);
}

std::string in_words(const Request& request) {
  constexpr auto kNames = std::to_array<std::string_view>(
      {"setup", "update", "check", "together", "resume_servers", "gather"});
  return text(kNames.at(static_cast<std::size_t>(request.kind)), '(', request.version,
              request.subset ? ", partial" : "", request.is_catch_up ? ", catch-up)" : ")");
}

/// It is empty for a message that is not worth a line of the history.
std::string in_words(const Message& message) {
  if (const auto* answer = std::get_if<Answer>(&message)) {
    return text(answer->fault ? "no" : "yes", " to ", doing(answer->phase),
                in_words(answer->stamp));
  }
  if (const auto* order = std::get_if<Order>(&message)) {
    return text("the order for ", doing(order->phase()), in_words(order->stamp));
  }
  if (const auto* abort = std::get_if<AbortRequest>(&message)) {
    return "a request to abort: " + abort->fault.message;
  }
  if (const auto* evict = std::get_if<Evict>(&message)) {
    return "an eviction: " + evict->fault.message;
  }
  const auto* heartbeat = std::get_if<LeaderHeartbeat>(&message);
  return heartbeat != nullptr && heartbeat->is_probe ? "a probe" : "";
}

std::optional<Message> commit_message_in(const control::Envelope& envelope) try {
  Decoder decoder(envelope.bytes);
  std::ignore = decoder.next<BuildId>();
  auto any = decoder.next<AnyMessage>();
  auto* message = std::get_if<Message>(&any);
  return message != nullptr ? std::optional(std::move(*message)) : std::nullopt;
} catch (const Failure&) {
  return std::nullopt;
}

}  // namespace

void Referee::see_call(const Rank& rank, const Request& request) {
  env_.note(rank.id(), "calls ", in_words(request));
  open(rank);
  ranks_[rank.id()].call = request;
  if (rank.id() == 0) {
    for (auto& [other, record] : ranks_) {
      record.silent = {};
      record.progress = 0;
    }
  }
}

void Referee::see_sent(Rank& rank, const std::vector<Outgoing>& outbox) {
  if (Coordinator* coordinator = rank.participant.coordinator()) {
    const View& view = coordinator->members().view();
    if (initial_.members.empty()) {
      initial_ = view_ = view;
    } else if (view.epoch != view_.epoch) {
      view_ = view;
    }
  }
  for (const auto& [to, message] : outbox) {
    if (const auto* order = std::get_if<Order>(&message)) {
      see_ordered(*order);
    } else if (const auto* outcome = std::get_if<Outcome>(&message)) {
      position_ = outcome->is_final() && std::ranges::count(to, 0) > 0 ? std::nullopt : position_;
    } else if (const auto* answer = std::get_if<Answer>(&message)) {
      const Phase vote = env_.shape.mode == Mode::staged ? Phase::pause : Phase::transfer;
      ranks_[rank.id()].has_voted = !answer->fault && answer->phase == vote;
      if (rank.id() == 0 && answer->phase == Phase::prepare_workers) {
        attempts_.at(answer->stamp.attempt).has_asked_workers = true;
      }
    }
  }
}

void Referee::see_ordered(const Order& order) {
  position_ = {order.stamp, order.phase(), env_.now};
  standstill_ = {};
  if (const Prepare* prepare = order.prepare()) {
    attempts_.try_emplace(order.stamp.attempt, AttemptRecord{prepare->request})
        .first->second.is_moot = prepare->is_moot;
  }
  AttemptRecord& attempt = attempts_.at(order.stamp.attempt);
  attempt.has_asked_workers &= order.phase() != Phase::prepare;
  attempt.is_written |= order.phase() == overwriting(env_.shape.mode);
  if (order.phase() == Phase::resume) {
    see_commit(attempt);
  }
}

void Referee::see_commit(AttemptRecord& attempt) {
  const Request& request = attempt.request;
  require(attempt.committed.empty(), "an attempt commits twice");
  require_equal_calls(attempt);
  attempt.committed = view_.ranks();
  if (!request.is_catch_up) {
    last_committed_.clear();
  }
  last_committed_.insert(attempt.committed.begin(), attempt.committed.end());
  const Writes writes = writes_of(request);
  Weights weights = commits_.rbegin()->second;
  for (std::size_t parameter = 0; parameter < kParameters; ++parameter) {
    weights[parameter] = writes[parameter] ? request.version : weights[parameter];
  }
  require(!request.is_catch_up ||
              *commits_.rbegin() == std::pair<const Version, Weights>(request.version, weights),
          "a catch-up commits other weights than the last update did");
  commits_[request.version] = weights;
  env_.note(0, "commits version ", request.version);
}

void Referee::require_equal_calls(const AttemptRecord& attempt) const {
  for (int rank = 0; rank < env_.shape.trainers; ++rank) {
    require(attempt.calls.contains(rank) && attempt.calls.at(rank) == attempt.request, "rank ",
            rank, " did not make the call that has succeeded");
  }
}

void Referee::see_heard(int rank, const control::Envelope& envelope) {
  const int from = envelope.from;
  if (from == 0) {
    ranks_[rank].waited = {};
  }
  if (envelope.bytes.empty()) {
    env_.note(rank, "hears that rank ", from, " is down");
    return;
  }
  const std::optional<Message> message =
      rank == 0 || env_.history ? commit_message_in(envelope) : std::nullopt;
  if (const std::string words = message && env_.history ? in_words(*message) : ""; !words.empty()) {
    env_.note(rank, "hears from rank ", from, " ", words);
  }
  if (rank != 0 || !message) {
    return;
  }
  RankRecord& sender = ranks_[from];
  sender.silent = {};
  const auto* heartbeat = std::get_if<Heartbeat>(&*message);
  if (heartbeat != nullptr && (!position_ || heartbeat->stamp != position_->stamp)) {
    return;  // it tells of progress in an earlier run
  }
  if (heartbeat != nullptr
          ? std::exchange(sender.progress, heartbeat->progress) != heartbeat->progress
          : !std::holds_alternative<LeaderHeartbeat>(*message)) {
    standstill_ = {};
  }
}

void Referee::see_order(const Rank& rank, const Order& order) {
  RankRecord& record = ranks_[rank.id()];
  const Attempt attempt = order.stamp.attempt;
  if (!record.is_open && !rank.is_trainer()) {
    open(rank);
  }
  if (record.is_open && !record.attempt) {
    require(attempt > record.closed, "rank ", rank.id(), " began attempt ", attempt,
            " out of turn");
    record.attempt = attempt;
    if (rank.is_trainer()) {
      attempts_.at(attempt).calls[rank.id()] = record.call.value();
    }
  }
  require(record.attempt == attempt, "rank ", rank.id(), " got an order of attempt ", attempt,
          ", which it is not in");
}

void Referee::open(const Rank& rank) {
  RankRecord& record = ranks_[rank.id()];
  require(!std::exchange(record.is_open, true), "rank ", rank.id(), " is in two calls at once");
  record.version_before = rank.engine ? rank.engine->version : std::nullopt;
  record.has_voted = false;
  record.waited = {};
}

void Referee::see_outcome(const Rank& rank, const Outcome& outcome) {
  env_.note(rank.id(), outcome.is_final() ? "ends: " : "winds up: ",
            outcome.fault ? std::string_view(outcome.fault->message) : "success");
  RankRecord& record = ranks_[rank.id()];
  // Between attempts, a rank can still learn that it is out of the job.
  require(record.is_open || rank.participant.is_orphaned(), "rank ", rank.id(),
          " got a second outcome of attempt ", outcome.stamp.attempt);
  if (!record.is_open) {
    return;
  }
  require(record.attempt ? record.attempt == outcome.stamp.attempt : outcome.fault.has_value(),
          "rank ", rank.id(), " got the outcome of an attempt that it is not in");
  if (!outcome.fault) {
    require_equal_calls(attempts_.at(outcome.stamp.attempt));
  }
  if (rank.engine) {
    check_gate(rank, outcome);
  }
  if (outcome.is_final()) {
    record.is_open = false;
    record.closed = std::max(record.closed, std::exchange(record.attempt, std::nullopt));
  }
}

void Referee::check_gate(const Rank& rank, const Outcome& outcome) {
  const RankRecord& record = ranks_[rank.id()];
  const AttemptRecord* attempt = record.attempt ? &attempts_.at(*record.attempt) : nullptr;
  const bool is_update =
      attempt != nullptr && attempt->request.kind == CallKind::update && !attempt->is_moot;
  if (!outcome.fault) {
    require(rank.serves() == (is_update ? attempt->request.version : record.version_before),
            "rank ", rank.id(), " does not serve after a success");
  } else if (outcome.fault->kind == Fault::Kind::dropped) {
    require(!rank.serves(), "rank ", rank.id(), " serves after it was dropped");
  } else if (outcome.fault->kind == Fault::Kind::in_doubt) {
    require(record.has_voted && !rank.serves(), "rank ", rank.id(),
            " is in doubt, so it must have voted, and closed its gate");
  } else if (is_update && std::ranges::count(attempt->committed, rank.id()) > 0) {
    require(rank.serves() == attempt->request.version, "rank ", rank.id(),
            " is not in doubt, yet missed the commit");
  } else if (!is_update || env_.shape.mode == Mode::staged) {
    require(rank.serves() == record.version_before, "rank ", rank.id(),
            " stopped serving, though nothing was committed");
  }
}

/// A server whose own request to resume has failed is excused.
void Referee::see_servers(const std::vector<Server>& servers, const Outcome& outcome) {
  if (!ranks_[0].call || attempts_.empty()) {
    return;
  }
  const AttemptRecord& attempt = attempts_.rbegin()->second;
  const Request& call = *ranks_[0].call;
  const bool resumes = call.kind == CallKind::resume_servers ||
                       (call.kind == CallKind::update && call.resumes_servers);
  for (const Server& server : servers) {
    if (!view_.has(server.first)) {
      continue;
    }
    if (call.is_catch_up && (attempt.is_moot || !server.is_provisional)) {
      require(!server.was_paused && !server.request, "server ", server.number,
              " is disturbed by a catch-up");
    } else if (call.is_catch_up ||
               (server.is_provisional && (outcome.fault || !writes_of(call).all()))) {
      continue;  // `inspect` sees to it that this one runs only with the last version
    } else if (!outcome.fault) {
      require(server.is_running || !resumes, "server ", server.number,
              " is paused after a success");
      require(!server.is_running || call.resumes_servers, "server ", server.number,
              " was resumed against the caller's wish");
    } else if (server.was_paused && server.was_running && !attempt.is_written &&
               (!server.is_doomed || server.step < Server::Step::collect)) {
      require(server.is_running, "server ", server.number,
              " stays paused, though nothing was written");
    }
  }
}

void Referee::see_step(const Rank& rank) {
  check_weights(rank);
  const int engine = rank.view().members.at(rank.id()).engine.value();
  std::vector<Version>& versions = step_versions_[engine];
  const std::uint64_t step = rank.engine->steps;
  versions.resize(std::max(versions.size(), step + 1), rank.serves().value());
  require(versions[step] == rank.serves(), "the ranks of engine ", engine, " ran step ", step,
          " on different versions");
}

void Referee::inspect(const Rank& rank) {
  check_weights(rank);
  if (rank.participant.is_engaged()) {
    check_deadlines(rank);
  }
}

void Referee::inspect(const Server& server, const std::deque<Rank>& ranks) const {
  for (int id = server.first; server.is_running && id < server.first + server.size; ++id) {
    if (const std::optional<Engine>& worker = ranks[id].engine) {
      const auto is_held = [&](const auto& commit) { return commit.second == worker->weights; };
      require(was_in_last_commit(id) ? is_held(*commits_.rbegin())
                                     : std::ranges::any_of(commits_, is_held),
              "server ", server.number, " runs on torn or stale weights");
    }
  }
}

bool Referee::was_in_last_commit(int rank) const { return last_committed_.contains(rank); }

void Referee::check_weights(const Rank& rank) const {
  const std::optional<Version> version = rank.serves();
  if (!version) {
    return;
  }
  const auto commit = commits_.find(*version);
  require(commit != commits_.end() && commit->second == rank.engine->weights, "rank ", rank.id(),
          " serves a torn version ", *version);
  const Version latest = commits_.rbegin()->first;
  require(version == latest || !was_in_last_commit(rank.id()), "rank ", rank.id(),
          " serves version ", *version, ", but its epoch has committed ", latest);
}

void Referee::check_deadlines(const Rank& rank) {
  require((ranks_[rank.id()].waited += kTick) <= kDeadline, "rank ", rank.id(),
          " waits for the coordinator past the deadline");
  if (rank.id() != 0 || !position_ || position_->phase == Phase::recover_servers) {
    return;
  }
  const AttemptRecord& attempt = attempts_.at(position_->stamp.attempt);
  const Request& request = attempt.request;
  const Phase phase = position_->phase;
  const bool is_users_work = phase == Phase::prepare && request.kind != CallKind::update &&
                             request.kind != CallKind::check;
  const bool is_for_servers = phase == Phase::pause_servers || phase > Phase::compare;
  require(is_users_work || is_for_servers || (standstill_ += kTick) <= kDeadline,
          "the coordinator waits for progress past the deadline");
  const bool has_workers =
      request.kind == CallKind::setup || (attempt.has_asked_workers && phase <= Phase::compare);
  for (const auto& [other, member] : view_.members) {
    const bool is_worker = !member.is_trainer() && member.engine_number < env_.shape.servers;
    const bool is_engaged =
        member.is_trainer() ||
        (!attempt.is_moot && (is_worker ? has_workers : !request.is_among_trainers()));
    Time::duration& silent = ranks_[other].silent;
    silent = is_engaged ? silent + kTick : Time::duration();
    require(silent <= kDeadline, "the coordinator waits for rank ", other, " past the deadline");
  }
}

}  // namespace weightcast::commit::simulation
