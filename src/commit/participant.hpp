// One rank's side of the two-phase commit.
#pragma once

#include <deque>
#include <optional>
#include <utility>
#include <variant>
#include <vector>

#include "commit/call_matcher.hpp"
#include "commit/coordinator.hpp"

namespace weightcast::commit {

/// The rank carries out the order and answers it, or winds up as the outcome says.
using Instruction = std::variant<Order, Outcome>;

/// What a rank does with its gate after an attempt has failed.
enum class RecoveryAction : std::uint8_t {
  serve_on,     ///< keep serving the earlier version, if there is one
  stay_closed,  ///< even if this rank's weights are intact, since another's may not be
  retire,       ///< it was dropped, and never serves again
};

/// `resumed` says whether this rank has carried out that attempt's order to resume.
[[nodiscard]] RecoveryAction recovery_of(const Outcome& outcome, Mode mode, bool resumed);

/// A state machine with no thread, clock or channel of its own. Its driver feeds it messages and
/// the time, sends what is in its outbox, and follows its instructions. Every attempt that begins
/// here ends with exactly one final outcome, whatever becomes of the other ranks.
class Participant {
 public:
  Participant(Rules rules, int rank) : rules_(std::move(rules)), rank_(rank) {}
  Participant(const Participant&) = delete;
  Participant& operator=(const Participant&) = delete;
  ~Participant() = default;

  /// Says which rank coordinates, and what messages call it.
  void follow(int coordinator, std::string name);
  /// Starts the coordinator on this rank, which must be the one that it follows.
  void lead(View first, Time now);

  /// Begins a call. The coordinator's rank may admit engines, and must then `announce` it.
  void begin(Request request, Time now);
  void announce(Time now);
  /// Makes an engine's rank take part in the next attempt whose number is above `after`.
  void listen(Attempt after, Time now);
  /// Returns false, and goes on listening, if an attempt has begun.
  bool stop_listening();

  /// The coordinator's messages wait here until the rank begins a call or listens.
  void hear(int from, Message message, Time now);
  /// Call it whenever the channel is empty, and many times in each heartbeat interval. A long gap
  /// means that this rank was itself frozen, and does not count against the others.
  void tick(Time now);

  /// Instructions come in order. An order may be stale by then, which `is_cut_short()` tells. An
  /// order to resume is carried out even so.
  [[nodiscard]] std::optional<Instruction> next_instruction();
  void answer(Answer answer);
  /// Says that work is going on, so that a long phase is not taken for a stall.
  void note_progress() { ++heartbeat_.progress; }
  void set_starved(bool starved) { heartbeat_.starved = starved; }
  /// Call it before aborting the connection. The abort makes peers fail too, and the coordinator
  /// then asks every rank for the cause.
  void note_transport_fault(Fault fault) { heartbeat_.transport_fault = std::move(fault); }

  /// Asks the coordinator to end the attempt now, and ends it alone if that takes long.
  void abort(Fault fault, Time now);
  /// The channel has failed, which ends this attempt and all later ones.
  void break_down(Fault fault);
  /// Leaves the job, between attempts. The coordinator's rank tells all members, and `others`.
  void leave(bool on_purpose, std::vector<int> others = {});

  [[nodiscard]] std::vector<Outgoing> take_outbox() { return std::exchange(outbox_, {}); }

  [[nodiscard]] int rank() const { return rank_; }
  [[nodiscard]] const Rules& rules() const { return rules_; }
  /// Returns null unless this rank is the coordinator's.
  [[nodiscard]] Coordinator* coordinator() { return coordinator_ ? &*coordinator_ : nullptr; }
  /// Whether the rank is in a call or an attempt, and has yet to get its final outcome.
  [[nodiscard]] bool is_engaged() const { return call_ || is_in_attempt_; }
  [[nodiscard]] bool has_instruction() const { return !instructions_.empty(); }
  /// Whether any outcome waits among the instructions.
  [[nodiscard]] bool is_cut_short() const;
  /// Set as soon as an eviction arrives, even if the rank is not listening.
  [[nodiscard]] const std::optional<Fault>& eviction() const { return eviction_; }
  /// Whether no attempt can begin any more.
  [[nodiscard]] bool is_orphaned() const { return orphaned_by_.has_value(); }
  /// Whether the rank is orphaned because the trainer went away without calling `leave()`.
  [[nodiscard]] bool may_get_new_trainer() const { return may_get_new_trainer_; }
  /// Returns the trainer's death if no outcome has reported it, and does so only once.
  [[nodiscard]] std::optional<Fault> take_death() { return std::exchange(unreported_death_, {}); }

 private:
  void process_backlog(Time now);
  /// Null unless the final outcome of that attempt is in the backlog.
  [[nodiscard]] const Outcome* find_outcome(Attempt attempt) const;
  /// If a rank is late for an attempt, or makes another call, the attempt may have ended without
  /// it, and the outcome may still be on its way. So the rank pings before it matches its call.
  bool awaits_ping(const Order& announcement);
  /// Matches the call without waiting for the ping's reply, so that an abort can name the attempt.
  void stop_awaiting_ping(Time now);
  /// Decides on the announcement at the head of the backlog. Returns whether to enter its attempt.
  bool match_call(const Order& announcement);
  void enter(Stamp stamp, Time now);
  void obey(const Order& order, Time now);
  void obey(const Outcome& outcome, Time now);
  void obey(const LeaderHeartbeat& heartbeat, Time now);
  void obey(const Evict& evict, Time now);
  void obey(const Leave& leave, Time now);
  void end(Outcome outcome);
  /// Ends the call or the attempt without waiting for the coordinator.
  void give_up(Fault fault);
  [[nodiscard]] std::string whereabouts() const;

  Rules rules_;
  int rank_;
  std::string coordinator_name_ = "rank 0";
  std::vector<Outgoing> outbox_;
  std::optional<Coordinator> coordinator_;
  std::map<int, Departure> early_departures_;  // from before the coordinator started
  std::deque<Message> backlog_;
  std::deque<Instruction> instructions_;
  CallMatcher matcher_;

  std::optional<Request> call_;    // until an attempt is matched with it
  std::optional<Attempt> pinged_;  // the last attempt that this call has asked about
  bool is_ping_due_ = false;
  bool is_listening_ = false;
  Attempt passed_ = 0;  // the rank enters only attempts after this one
  bool is_in_attempt_ = false;
  Stamp stamp_;
  std::optional<Phase> phase_;  // nothing until the first order of a run
  std::optional<Phase> next_;   // as in the last order
  bool answered_yes_ = false;
  Heartbeat heartbeat_;
  Time last_heartbeat_;
  Time last_heard_;
  Time last_tick_;
  std::optional<std::pair<Fault, Time>> aborted_;

  std::optional<Fault> eviction_;
  std::optional<Fault> channel_failure_;  // no attempt can begin after the present one
  std::optional<Fault> orphaned_by_;
  std::optional<Fault> unreported_death_;
  bool may_get_new_trainer_ = false;
  bool has_left_ = false;
};

}  // namespace weightcast::commit
