// A whole job in one thread, with a simulated clock, which the Referee checks.
#pragma once

#include <deque>
#include <functional>
#include <optional>

#include "commit/simulation/rank.hpp"

namespace weightcast::commit::simulation {

/// The phases that an update can have, in their order.
[[nodiscard]] inline std::vector<Phase> phases_of(Mode mode, bool has_servers = false) {
  const Course course{.mode = mode, .has_servers = has_servers};
  std::vector<Phase> phases;
  for (std::optional<Phase> phase = Phase::prepare; phase; phase = course.after(*phase)) {
    phases.push_back(*phase);
  }
  return phases;
}

class Cluster {
 public:
  /// Starts the initial ranks. If it `sets_up`, it also runs their constructors to the end.
  explicit Cluster(const JobShape& shape = {}, bool sets_up = true);

  [[nodiscard]] Rank& operator[](int rank) { return ranks.at(rank); }

  /// The trainer's ranks make the call when they are ready. An update's version is the number of
  /// the call, from 1, and a catch-up's is the last that was committed.
  void request(Request request = {}, std::optional<Deviation> deviation = std::nullopt);
  /// Starts an engine, and returns its first rank.
  int launch(int number, int size);
  /// Also waits until the engine has joined.
  int join(int number, int size);

  void step();
  void run_for(Time::duration span);
  /// Throws a Violation if that takes many timeouts.
  void run_until(const std::function<bool()>& done);
  /// Runs until no rank has anything left to do.
  void settle();
  /// Requests, settles, and returns the coordinator's last outcome.
  Outcome attempt(Request request = {}, std::optional<Deviation> deviation = std::nullopt);

  Environment env;
  Referee referee{env};
  std::deque<Rank> ranks;
  Servers servers{env, ranks};

 private:
  void start(membership::Seat seat);
};

}  // namespace weightcast::commit::simulation
