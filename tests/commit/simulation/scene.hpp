// What the ranks of a pretend cluster have in common.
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

/// One communicator. Its rounds are counted over its whole life, so one that is used again after a
/// transfer was cut short delivers the wrong buckets.
struct Wire {
  std::vector<Version> buckets;       ///< one for each round
  std::map<int, std::size_t> posted;  ///< rounds, by rank
  std::set<int> aborted;
};

struct Scene {
  Scene(const Rules& job_rules, std::uint64_t seed) : rules(job_rules), dice(seed) {}

  /// Adds a line to the history, if one is kept.
  void note(int rank, const auto&... words) {
    if (history) {
      *history += text(Seconds(now - Time()).count(), " s\trank ", rank, " ", words..., "\n");
    }
  }

  Rules rules;
  Time now;
  test::Dice dice;
  Network network{now, dice};
  /// May change or add to what a rank sends, after the referee has seen it.
  std::function<void(int from, std::vector<Letter>&)> tamper;

  bool streams = false;  ///< so an update has the phase `read`
  std::deque<Wire> wires{1};
  bool wires_break = true;  ///< as Gloo's do; otherwise the neighbours of a lost rank only starve

  std::vector<Request> requests;              ///< each trainer rank makes them all, in its own time
  std::vector<std::map<int, Mate>> knocking;  ///< engines that wait for a full update
  std::optional<std::string> history;
};

}  // namespace weightcast::commit::simulation
