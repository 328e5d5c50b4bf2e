// Watches a pretend cluster, and throws as soon as it breaks a promise that holds under any fault.
#pragma once

#include <map>
#include <optional>
#include <stdexcept>
#include <vector>

#include "commit/simulation/engine.hpp"
#include "commit/simulation/scene.hpp"

namespace weightcast::commit::simulation {

class Rank;

struct Violation : std::runtime_error {
  using std::runtime_error::runtime_error;
};

void require(bool holds, const auto&... complaint) {
  if (!holds) {
    throw Violation(text(complaint...));
  }
}

/// The timeout and one heartbeat. It counts the time for which the waiting rank itself runs, and
/// bounds three waits: a rank's for a word from the coordinator, the coordinator's for a word from
/// each rank, and, except in an errand, the coordinator's for progress anywhere.
inline constexpr Time::duration kDeadline = kTimeout + (kTimeout / 8);

class Referee {
 public:
  /// `scene` must outlive it.
  Referee(Scene& scene, const Team& team)
      : scene_(scene), team_(team), commits_{{0, {Weights{}, team}}} {}

  void see_begin(const Rank& rank, Attempt attempt);
  void see_sent(Rank& rank, const Letter& letter);
  void see_heard(int rank, int from, const Message& message);
  void see_order(const Rank& rank, const Order& order);
  void see_outcome(const Rank& rank, const Outcome& outcome);
  void see_step(const Rank& rank);
  /// After each of the rank's ticks.
  void inspect(const Rank& rank);

  /// What the coordinator has last ordered, unless that attempt is over.
  struct Position {
    Stamp stamp;
    Phase phase;
    Time since;
  };
  [[nodiscard]] const std::optional<Position>& position() const { return position_; }
  /// As of the coordinator's last letter.
  [[nodiscard]] const Team& team() const { return team_; }
  [[nodiscard]] bool is_founder(int rank) const { return commits_.at(0).team.has(rank); }

 private:
  struct File {
    std::optional<Attempt> open;
    Attempt closed = 0;
    std::optional<Version> version_before;
    bool has_voted = false;  // yes, in the phase before the commit
    std::uint64_t progress = 0;
    Time::duration waited{};  // for the coordinator
    Time::duration silent{};  // to the coordinator
  };
  struct Commit {
    Weights weights;
    Team team;
  };

  void see_ordered(const Order& order);
  void open(const Rank& rank, Attempt attempt);
  void check_gate(const Rank& rank, const Outcome& outcome);
  void check_weights(const Rank& rank) const;
  void check_deadlines(const Rank& rank);

  Scene& scene_;
  Team team_;
  std::map<int, File> files_;
  std::optional<Position> position_;
  Time::duration standstill_{};

  std::map<Version, Commit> commits_;
  std::map<int, std::vector<Version>> step_versions_;  // by engine
};

}  // namespace weightcast::commit::simulation
