// Watches a simulated cluster, and throws as soon as it breaks a promise that holds under any
// fault.
#pragma once

#include <deque>
#include <map>
#include <optional>
#include <set>
#include <stdexcept>
#include <vector>

#include "commit/simulation/engine.hpp"
#include "commit/simulation/servers.hpp"
#include "control/channel.hpp"

namespace weightcast::commit::simulation {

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
/// each rank, and, in an update or a check, the coordinator's for progress anywhere.
inline constexpr Time::duration kDeadline = kTimeout + (kTimeout / 8);

class Referee {
 public:
  /// `env` must outlive it.
  explicit Referee(Environment& env) : env_(env) {}

  void see_call(const Rank& rank, const Request& request);
  void see_sent(Rank& rank, const std::vector<Outgoing>& outbox);
  void see_heard(int rank, const control::Envelope& envelope);
  void see_order(const Rank& rank, const Order& order);
  void see_outcome(const Rank& rank, const Outcome& outcome);
  /// Follows each of the coordinator's final outcomes.
  void see_servers(const std::vector<Server>& servers, const Outcome& outcome);
  void see_step(const Rank& rank);
  /// These follow each tick.
  void inspect(const Rank& rank);
  void inspect(const Server& server, const std::deque<Rank>& ranks) const;

  /// What the coordinator has last ordered, unless that attempt is over.
  struct Position {
    Stamp stamp;
    Phase phase;
    Time since;
  };
  [[nodiscard]] const std::optional<Position>& position() const { return position_; }
  /// As of the coordinator's last message.
  [[nodiscard]] const View& view() const { return view_; }
  [[nodiscard]] Version last_version() const { return commits_.rbegin()->first; }
  [[nodiscard]] bool is_initial(int rank) const { return initial_.has(rank); }

 private:
  struct RankRecord {
    bool is_open = false;            // it is in a call or an attempt
    std::optional<Request> call;     // the last that it began
    std::optional<Attempt> attempt;  // once it has an order
    std::optional<Attempt> closed;
    std::optional<Version> version_before;
    bool has_voted = false;  // yes, in the phase before the commit
    std::uint64_t progress = 0;
    Time::duration waited{};  // for the coordinator
    Time::duration silent{};  // to the coordinator
  };
  struct AttemptRecord {
    Request request;
    std::map<int, Request> calls = {};  // with which each trainer rank entered it
    bool has_asked_workers = false;     // in its present run
    bool is_moot = false;
    bool is_written = false;
    std::vector<int> committed = {};  // the members at the commit
  };

  void see_ordered(const Order& order);
  void see_commit(AttemptRecord& attempt);
  void require_equal_calls(const AttemptRecord& attempt) const;
  void open(const Rank& rank);
  void check_gate(const Rank& rank, const Outcome& outcome);
  void check_weights(const Rank& rank) const;
  void check_deadlines(const Rank& rank);
  [[nodiscard]] bool was_in_last_commit(int rank) const;

  Environment& env_;
  View initial_;
  View view_;
  std::map<int, RankRecord> ranks_;
  std::map<Attempt, AttemptRecord> attempts_;
  std::optional<Position> position_;
  Time::duration standstill_{};

  std::map<Version, Weights> commits_{{0, {}}};
  std::set<int> last_committed_;  // the members at the last commit, and those caught up since
  std::map<int, std::vector<Version>> step_versions_;  // by engine
};

}  // namespace weightcast::commit::simulation
