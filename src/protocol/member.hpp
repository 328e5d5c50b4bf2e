// One rank's side of the protocol.
#pragma once

#include <deque>
#include <optional>
#include <utility>
#include <variant>
#include <vector>

#include "protocol/coordinator.hpp"
#include "protocol/messages.hpp"
#include "protocol/team.hpp"

namespace weightcast::protocol {

/// Carry out the order and answer it, or end the attempt with the outcome.
using Instruction = std::variant<Order, Outcome>;

/// A state machine with no thread, clock or channel of its own. Its driver feeds it messages and
/// the time, sends what is in its outbox, and follows its instructions. Every attempt that begins
/// here ends with exactly one outcome, whatever becomes of the other ranks.
class Member {
 public:
  Member(Team team, int rank);
  Member(const Member&) = delete;
  Member& operator=(const Member&) = delete;
  ~Member() = default;

  /// A trainer rank begins the next attempt. The other ranks are drawn in by its first order.
  void begin(Request request, Time now);
  /// Takes no part in attempts up to that one, though their orders may be on the way.
  void pass_over(Attempt attempt);

  /// Hold messages back while `has_outcome()`: they belong to the next attempt.
  void hear(int from, const Message& message, Time now);
  void tick(Time now);

  /// Instructions come in order. An order may be stale by then, which `has_outcome()` tells.
  [[nodiscard]] std::optional<Instruction> next_instruction();
  void answer(Answer answer);
  /// Says that work is going on, so that a long phase is not taken for a stall.
  void note_progress() { ++heartbeat_.progress; }
  void set_starved(bool starved) { heartbeat_.starved = starved; }

  /// Asks the coordinator to end the attempt now, and ends it alone if that takes long.
  void withdraw(Fault fault, Time now);
  /// The channel has failed. Ends the attempt, and all that would follow.
  void break_down(Fault fault, Time now);
  void say_farewell();

  [[nodiscard]] std::vector<Letter> take_outbox() { return std::exchange(outbox_, {}); }

  [[nodiscard]] int rank() const { return rank_; }
  [[nodiscard]] const Team& team() const { return team_; }
  [[nodiscard]] bool engaged() const { return engaged_; }
  [[nodiscard]] bool has_instruction() const { return !instructions_.empty(); }
  [[nodiscard]] bool has_outcome() const;
  /// Whether no attempt can begin any more.
  [[nodiscard]] bool orphaned() const { return orphaned_by_.has_value(); }

 private:
  void engage(Attempt attempt, Time now);
  void follow(const Order& order, Time now);
  void end(Outcome outcome);
  /// Ends the attempt without the coordinator's word.
  void give_up(Fault fault);

  Team team_;
  int rank_;
  std::vector<Letter> outbox_;
  std::optional<Coordinator> coordinator_;
  std::deque<Instruction> instructions_;

  Attempt attempt_ = 0;
  bool engaged_ = false;
  std::optional<Phase> phase_;  // nothing until the first order
  bool answered_yes_ = false;
  Heartbeat heartbeat_;
  Time last_heartbeat_;
  Time last_heard_;
  std::optional<std::pair<Fault, Time>> withdrawn_;
  std::optional<Fault> orphaned_by_;
};

}  // namespace weightcast::protocol
