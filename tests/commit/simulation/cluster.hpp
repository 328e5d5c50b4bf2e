// A whole job in one thread, with a pretend clock, under the referee's eye.
#pragma once

#include <deque>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "commit/simulation/rank.hpp"

namespace weightcast::commit::simulation {

/// The trainer's ranks come first, and rank 0 coordinates. Rank N is on "hostN".
struct Blueprint {
  int trainers = 2;
  std::vector<int> engines = {2, 1};  ///< the ranks of each, which are numbered from 0
  bool colocated = false;             ///< the trainer's ranks are also one more engine
  Mode mode = Mode::in_place;
  std::optional<int> min_engines = std::nullopt;
  bool streams = false;
  std::uint64_t seed = 0;
};

class Cluster {
 public:
  explicit Cluster(const Blueprint& blueprint = {});

  [[nodiscard]] Rank& operator[](int rank) { return ranks.at(rank); }

  /// The trainer's ranks make it when they are ready. Its version is the number of its attempt.
  void request(Request request = {});
  /// Starts an engine, which knocks. Returns its first rank.
  int join(int number, int size);

  void step();
  void run_for(Time::duration span);
  /// Throws a Violation if that takes many timeouts.
  void run_until(const std::function<bool()>& done);
  /// Runs until no rank has anything left to do.
  void settle();
  /// Requests, settles, and returns the coordinator's outcome.
  Outcome attempt(Request request = {});

  Scene scene;
  Referee referee;
  std::deque<Rank> ranks;

 private:
  Cluster(const Blueprint& blueprint, const Team& team);
};

}  // namespace weightcast::commit::simulation
