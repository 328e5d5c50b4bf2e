// What the ranks of a simulated cluster have in common.
#pragma once

#include <deque>
#include <functional>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "base/text.hpp"
#include "commit/simulation/network.hpp"

namespace weightcast::commit::simulation {

/// The trainer's ranks come first, and rank 0 coordinates. Rank N is on "hostN".
struct JobShape {
  int trainers = 2;
  std::vector<int> engines = {2, 1};  ///< the size of each; they are numbered from 0
  int servers = 0;                    ///< the first so many engines are servers
  bool colocated = false;             ///< the trainer's ranks are also one more engine
  Mode mode = Mode::in_place;
  std::optional<int> min_engines = std::nullopt;
  bool streams = false;     ///< so an update has the phase `read`
  bool is_elastic = false;  ///< the job forms with any engines, and not only with the first ranks
  bool is_polled = false;   ///< as under MPI, other trainer ranks hear messages only during calls
  std::uint64_t seed = 0;
};

/// Its rounds are counted over its whole life, so one that is used again after a transfer was cut
/// short delivers the wrong buckets.
struct Communicator {
  std::vector<Version> buckets;       ///< one for each round
  std::map<int, std::size_t> posted;  ///< rounds, by rank
  std::set<int> aborted;
};

/// How one trainer rank departs from a call that the others make.
struct Deviation {
  enum class Kind : std::uint8_t { skips, gives_up, calls_otherwise };

  int rank = 0;
  Kind kind = Kind::skips;
};

struct ScriptedCall {
  Request request;
  std::optional<Deviation> deviation = std::nullopt;
};

struct Environment {
  explicit Environment(JobShape job) : shape(std::move(job)), dice(shape.seed) {}

  /// Adds a line to the history, if one is kept.
  void note(int rank, const auto&... words) {
    if (history) {
      *history += text(Seconds(now - Time()).count(), " s\trank ", rank, " ", words..., "\n");
    }
  }

  const JobShape shape;
  Time now;
  test::Dice dice;
  Network network{now, dice};
  /// May change or add to what a rank sends, after the referee has seen it.
  std::function<void(int from, std::vector<Outgoing>&)> tamper;

  std::deque<Communicator> communicators;
  bool connections_break = true;  ///< as with TCP; otherwise a lost rank's neighbours only starve

  std::vector<ScriptedCall> script;  ///< each trainer rank makes all these calls, in its own time
  int ranks = 0;                     ///< that have been started
  std::optional<std::string> history;
};

}  // namespace weightcast::commit::simulation
