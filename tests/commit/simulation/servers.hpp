// Inference servers, and a model of the ServerPool that drives them from the coordinator's rank.
#pragma once

#include <deque>
#include <optional>
#include <vector>

#include "commit/participant.hpp"
#include "commit/simulation/environment.hpp"

namespace weightcast::commit::simulation {

class Rank;

struct Server {
  enum class Step : std::uint8_t { none, inspect, pause, receive, collect, finish, resume };

  int number = 0;
  int first = 0;  ///< the rank of its first worker
  int size = 1;
  bool is_running = true;  ///< it generates from whatever its workers hold, and has no gate
  /// The next request for that step has no effect. It fails, or else it never returns.
  std::optional<Step> fails_at = std::nullopt;
  bool hangs = false;

  // The rest is what the pool knows.
  bool is_provisional = false;
  bool takes_part = true;  ///< in this attempt
  Step step = Step::none;  ///< the last that was started in this attempt
  bool was_running = false;
  bool was_paused = false;
  std::optional<Step> request = std::nullopt;  ///< in progress
  bool is_doomed = false;                      ///< that request
};

class Servers {
 public:
  /// Both must outlive it.
  Servers(Environment& env, std::deque<Rank>& ranks) : env_(env), ranks_(ranks) {}

  void begin_attempt();
  /// Works on the servers' part of an order for one tick, and returns whether it is done.
  [[nodiscard]] bool carry_out(const Order& order, const Request& request);
  /// Reports the requests to receive that have failed.
  void watch();
  /// Reports the failures that it has gathered. An order that is cut short must end with this.
  void report();

  std::vector<Server> all;

 private:
  using Step = Server::Step;

  [[nodiscard]] bool run(Step step);
  void start_receiving(Attempt attempt);
  [[nodiscard]] bool recover(const RecoverServers& order);
  static void start(Server& server, Step step);
  /// Returns whether every request has ended. If it `keeps_deadline`, slow requests fail.
  bool poll(bool keeps_deadline);
  /// Whether the request has succeeded, or nothing if it has yet to end.
  [[nodiscard]] std::optional<bool> result_of(Server& server);
  [[nodiscard]] std::optional<bool> result_of_workers(const Server& server) const;
  void follow_view();

  Environment& env_;
  std::deque<Rank>& ranks_;
  std::vector<ServerFailure> failures_;
  Time::duration waited_{};
  bool is_resuming_ = false;  // in a recovery
};

}  // namespace weightcast::commit::simulation
