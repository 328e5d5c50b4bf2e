// One rank's side of the protocol.
#pragma once

#include <deque>
#include <optional>
#include <utility>
#include <variant>
#include <vector>

#include "commit/coordinator.hpp"
#include "commit/messages.hpp"
#include "commit/team.hpp"

namespace weightcast::commit {

/// Carry out the order and answer it, or wind up as the outcome says.
using Instruction = std::variant<Order, Outcome>;

/// What a failed outcome leaves a rank's gate to do.
enum class RecoveryAction : std::uint8_t {
  serve_on,   ///< with what it served before, if anything
  stay_shut,  ///< even if untouched: other ranks may not be, and nobody resumes alone
  retire,     ///< it was dropped, and never serves again
};

/// `resumed` says whether this rank has carried out that attempt's order to resume.
[[nodiscard]] RecoveryAction recovery_of(const Outcome& outcome, Mode mode, bool resumed);

/// A state machine with no thread, clock or channel of its own. Its driver feeds it messages and
/// the time, sends what is in its outbox, and follows its instructions. Every attempt that begins
/// here ends with exactly one outcome that does not start over, whatever becomes of the others.
class Participant {
 public:
  /// A rank that waits to be admitted is not in the team that it starts with.
  Participant(const Rules& rules, Team team, int rank);
  Participant(const Participant&) = delete;
  Participant& operator=(const Participant&) = delete;
  ~Participant() = default;

  /// A trainer rank begins the next attempt. The other ranks are drawn in by its first order.
  void begin(Request request, Time now);
  /// Takes no part in attempts up to that one, though their orders may be on the way.
  void pass_over(Attempt attempt);

  /// Hold both back while `has_outcome()`: they belong to the next attempt.
  void hear(int from, const Message& message, Time now);
  void hear_of_death(int rank, Time now);
  /// Call it many times in each heartbeat interval. A long gap means that this rank was itself
  /// frozen, and does not count against the others.
  void tick(Time now);

  /// Instructions come in order. An order may be stale by then, which `is_cut_short()` tells. One
  /// to resume is carried out even so.
  [[nodiscard]] std::optional<Instruction> next_instruction();
  void answer(Answer answer);
  /// Says that work is going on, so that a long phase is not taken for a stall.
  void note_progress() { ++heartbeat_.progress; }
  void set_starved(bool starved) { heartbeat_.starved = starved; }
  /// Comes before the abort, so that any roll call which the abort sets off will hear of it.
  void note_wire_fault(Fault fault) { heartbeat_.wire_fault = std::move(fault); }

  /// Asks the coordinator to end the attempt now, and ends it alone if that takes long.
  void withdraw(Fault fault, Time now);
  /// The channel has failed. Ends the attempt, and all that would follow.
  void break_down(Fault fault, Time now);
  /// Between attempts. No other can begin afterwards.
  void say_farewell(bool on_purpose);

  [[nodiscard]] std::vector<Letter> take_outbox() { return std::exchange(outbox_, {}); }

  [[nodiscard]] int rank() const { return rank_; }
  [[nodiscard]] const Rules& rules() const { return rules_; }
  /// Null on every other rank.
  [[nodiscard]] Coordinator* coordinator() { return coordinator_ ? &*coordinator_ : nullptr; }
  [[nodiscard]] bool engaged() const { return engaged_; }
  [[nodiscard]] bool has_instruction() const { return !instructions_.empty(); }
  /// Whether an outcome waits among the instructions, and whether it is the attempt's last.
  [[nodiscard]] bool is_cut_short() const;
  [[nodiscard]] bool has_outcome() const;
  /// Whether no attempt can begin any more.
  [[nodiscard]] bool orphaned() const { return orphaned_by_.has_value(); }
  /// Whether that is because the trainer went without meaning to end the job.
  [[nodiscard]] bool may_get_new_trainer() const { return may_get_new_trainer_; }

 private:
  void engage(Attempt attempt, Time now);
  void obey(const Order& order, Time now);
  void obey(const Outcome& outcome, Time now);
  void obey(const LeaderHeartbeat& pulse, Time now);
  void obey(const Evict& dismissal, Time now);
  void obey(const Leave& farewell, Time now);
  void lose_coordinator(Fault fault, bool may_be_replaced);
  void end(Outcome outcome);
  /// Ends the attempt without the coordinator's word.
  void give_up(Fault fault);
  [[nodiscard]] std::string whereabouts() const;

  Rules rules_;
  int rank_;
  std::string coordinator_name_;
  std::vector<Letter> outbox_;
  std::optional<Coordinator> coordinator_;
  std::deque<Instruction> instructions_;

  Stamp stamp_;
  bool engaged_ = false;
  std::optional<Phase> phase_;  // nothing until the first order of a run
  OptionalPhases optional_;
  bool is_update_ = false;
  bool answered_yes_ = false;
  Heartbeat heartbeat_;
  Time last_heartbeat_;
  Time last_heard_;
  Time last_tick_;
  std::optional<std::pair<Fault, Time>> withdrawn_;
  std::optional<Fault> orphaned_by_;
  bool may_get_new_trainer_ = false;
  bool said_farewell_ = false;
};

}  // namespace weightcast::commit
