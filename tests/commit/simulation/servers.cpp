#include "commit/simulation/servers.hpp"

#include <algorithm>

#include "commit/simulation/rank.hpp"

namespace weightcast::commit::simulation {

void Servers::begin_attempt() {
  for (Server& server : all) {
    server.step = Step::none;
    server.was_paused = false;
    server.request.reset();
  }
  is_resuming_ = false;
}

bool Servers::carry_out(const Order& order, const Request& request) {
  follow_view();
  if (const auto* recovery = std::get_if<RecoverServers>(&order.task)) {
    return recover(*recovery);
  }
  if (ranks_.front().participant.is_cut_short()) {
    return false;
  }
  switch (order.phase()) {
    case Phase::prepare:
      return run(Step::inspect);
    case Phase::pause_servers:
      if (!run(Step::pause)) {
        return false;
      }
      [[fallthrough]];
    case Phase::prepare_workers:
      if ((env_.shape.mode == Mode::staged) == (order.phase() == Phase::pause_servers)) {
        start_receiving(order.stamp.attempt);
      }
      return true;
    case Phase::finish_servers:
      return run(Step::collect) && (request.kind != CallKind::update || run(Step::finish));
    default:
      return run(Step::resume);
  }
}

void Servers::watch() {
  if (std::ranges::count(all, Step::receive, &Server::step) > 0) {
    poll(/*keeps_deadline=*/false);
    report();
  }
}

void Servers::report() {
  waited_ = {};
  if (!failures_.empty()) {
    ranks_.front().report(std::exchange(failures_, {}));
  }
}

bool Servers::run(Step step) {
  if (std::ranges::any_of(all, [&](const Server& it) { return it.step > step; })) {
    return true;  // the attempt has started over
  }
  for (Server& server : all) {
    if (step == Step::collect && server.takes_part) {
      server.step = step;  // it only waits for the request to receive
    } else if (server.step < step && server.takes_part) {
      start(server, step);
    }
  }
  if (!poll(/*keeps_deadline=*/true)) {
    return false;
  }
  report();
  follow_view();
  return !ranks_.front().participant.is_cut_short();
}

void Servers::start_receiving(Attempt attempt) {
  for (Server& server : all) {
    if (server.step < Step::receive && server.takes_part) {
      start(server, Step::receive);
      for (int worker = 0; worker < server.size && !server.is_doomed; ++worker) {
        ranks_[server.first + worker].ask_to_receive(attempt - 1);
      }
    }
  }
}

bool Servers::recover(const RecoverServers& order) {
  for (Server& server : all) {
    server.step = Step::collect;
  }
  if (!poll(/*keeps_deadline=*/true)) {
    return false;
  }
  failures_.clear();
  waited_ = {};
  if (std::exchange(is_resuming_, true)) {
    return true;
  }
  for (Server& server : all) {
    if (order.may_resume && server.was_paused && server.was_running && server.takes_part) {
      start(server, Step::resume);
    }
  }
  return false;
}

void Servers::start(Server& server, Step step) {
  server.step = step;
  server.request = step;
  server.was_paused |= step == Step::pause;
  server.is_doomed = server.fails_at == step;
  if (server.is_doomed) {
    server.fails_at.reset();
  }
}

bool Servers::poll(bool keeps_deadline) {
  const bool is_late = keeps_deadline && (waited_ += kTick) >= kTimeout;
  for (Server& server : all) {
    if (!server.request) {
      continue;
    }
    const std::optional<bool> has_succeeded = result_of(server);
    if (!has_succeeded && !is_late) {
      continue;
    }
    if (!has_succeeded.value_or(false)) {
      failures_.push_back({server.number, text("server ", server.number, " failed in step ",
                                               static_cast<int>(*server.request))});
      env_.note(0, "finds that ", failures_.back().message);
    }
    server.request.reset();
  }
  return std::ranges::none_of(all, [](const Server& it) { return it.request.has_value(); });
}

std::optional<bool> Servers::result_of(Server& server) {
  if (env_.dice.one_in(2) || (server.is_doomed && server.hangs)) {
    return std::nullopt;
  }
  if (server.is_doomed) {
    return false;
  }
  if (server.request == Step::receive) {
    return result_of_workers(server);
  }
  if (server.request == Step::inspect) {
    server.was_running = server.is_running;
  } else if (server.request != Step::finish) {
    server.is_running = server.request == Step::resume;
    env_.note(0, server.is_running ? "resumes" : "pauses", " server ", server.number);
  }
  return true;
}

std::optional<bool> Servers::result_of_workers(const Server& server) const {
  bool has_succeeded = true;
  for (int rank = server.first; rank < server.first + server.size; ++rank) {
    const Rank& worker = ranks_[rank];
    if (worker.is_asked() && !worker.has_exited()) {
      return std::nullopt;
    }
    has_succeeded &= !worker.is_asked() && !worker.has_failed_request();
  }
  return has_succeeded;
}

void Servers::follow_view() {
  const auto standings = ranks_.front().participant.coordinator()->members().standings();
  for (Server& server : all) {
    if (const auto found = standings.find(server.number); found != standings.end()) {
      server.is_provisional = found->second.is_provisional;
      server.takes_part = !found->second.is_set_aside;
    } else {
      server.takes_part = false;
      server.step = Step::none;
      server.request.reset();
    }
  }
}

}  // namespace weightcast::commit::simulation
