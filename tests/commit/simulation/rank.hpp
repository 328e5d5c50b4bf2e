// One process: the real RankProtocol, under a model of the two threads of src/runtime.
#pragma once

#include <deque>
#include <functional>
#include <optional>
#include <vector>

#include "commit/rank_protocol.hpp"
#include "commit/simulation/engine.hpp"
#include "commit/simulation/referee.hpp"
#include "commit/simulation/servers.hpp"
#include "membership/admission.hpp"

namespace weightcast::commit::simulation {

class Rank {
 public:
  /// The rank begins to join. The references must outlive it.
  Rank(Environment& env, Referee& referee, Servers& servers, int id, membership::Seat place);

  /// Both of its threads, and its engine, run for a tick.
  void step();

  void crash(bool is_reported);
  void freeze(Time until);
  /// The caller's thread hangs in its order in progress, while heartbeats go on.
  void stick(Time until) { stuck_until_ = until; }
  /// Likewise, but it makes progress.
  void work_slowly(Time until) { slow_until_ = until; }
  /// A trainer rank makes its next call no sooner.
  void train(Time until) { trains_until_ = until; }
  /// These three hit its order in progress.
  void fail();
  void damage_buckets() { work_.value().is_damaged = true; }
  void break_connection() { work_.value().is_broken = true; }
  /// Its `on_wait` hook throws.
  void abort();
  /// Its channel fails.
  void break_down();
  /// It leaves as soon as it is between attempts.
  void leave(bool on_purpose) { leaves_on_purpose_ = on_purpose; }
  /// Frees its connection, unless it is in an attempt.
  void release();

  /// A server's worker takes part in an attempt only on request, or if staged, installs only then.
  void ask_to_receive(Attempt after) { requests_.push_back(after); }
  [[nodiscard]] bool is_asked() const { return !requests_.empty(); }
  [[nodiscard]] bool has_failed_request() const { return has_failed_request_; }
  /// On the coordinator's rank.
  void report(const std::vector<ServerFailure>& failures);

  [[nodiscard]] int id() const { return participant.rank(); }
  [[nodiscard]] bool is_trainer() const { return !seat.engine; }
  [[nodiscard]] bool is_worker() const { return seat.engine && *seat.engine < env_.shape.servers; }
  [[nodiscard]] bool is_running() const { return env_.now >= frozen_until_; }
  [[nodiscard]] bool has_exited() const { return has_exited_; }
  /// Whether it will never take part again.
  [[nodiscard]] bool is_gone() const {
    return frozen_until_ == kNever || participant.is_orphaned() || participant.eviction();
  }
  [[nodiscard]] bool is_joining() const { return join_deadline_ && frozen_until_ != kNever; }
  /// Whether it is in no attempt, and has made all the calls of the script.
  [[nodiscard]] bool is_idle() const;
  /// Whether it has nothing left to do, for now or for good.
  [[nodiscard]] bool is_at_rest() const;
  /// Whether it came late, and has yet to resume for the first time.
  [[nodiscard]] bool is_provisional() const { return is_provisional_; }
  [[nodiscard]] std::optional<Version> serves() const {
    return engine ? engine->serves() : std::nullopt;
  }
  /// The last that it has adopted.
  [[nodiscard]] const View& view() const { return view_; }

  const membership::Seat seat;
  membership::Admission admission;
  RankProtocol protocol;
  Participant& participant = protocol.participant();
  std::optional<Engine> engine;

  /// Runs when it has taken an order, and before it does any of it.
  std::function<void(const Order&, Answer&)> on_order;
  std::vector<Order> orders;
  std::vector<Outcome> outcomes;    ///< the last of each call or attempt
  std::optional<Fault> join_error;  ///< what its constructor threw

 private:
  struct Work {
    Order order;
    Answer answer;
    bool is_damaged = false;
    bool is_broken = false;
    bool has_begun = false;
    // These are for a phase that uses the transport.
    std::size_t parameter = 0;
    bool is_posted = false;
    std::uint64_t sent = 0;
    std::uint64_t received = 0;
  };

  [[nodiscard]] bool is_coordinator() const { return id() == 0; }
  [[nodiscard]] bool is_staged() const { return env_.shape.mode == Mode::staged; }
  [[nodiscard]] bool acts_on_request() const { return is_worker() && !is_staged(); }
  [[nodiscard]] bool is_in_attempt() const;

  // The progress thread runs these.
  void exchange_messages();
  void hear(const control::Envelope& envelope);
  void send_messages();

  // The caller's thread runs the rest. These are in join.cpp.
  [[nodiscard]] membership::Member describe() const;
  void go_on_joining();
  void end_set_up(const Outcome& outcome);
  /// The constructor throws, and the process exits.
  void fail_to_join(Fault fault);
  void admit_waiting_engines();

  void follow_instructions();
  void take_in_hand(Order order);
  void pass_time();
  void make_call(const ScriptedCall& call);
  void begin(const Request& request);
  void wind_up(const Outcome& outcome);
  /// Returns whether the work is done. Otherwise it waits, and may be interrupted.
  [[nodiscard]] bool carry_out(Work& work);
  void prepare(const Order& order, Answer& answer);
  [[nodiscard]] Exchanged exchange_addresses();
  [[nodiscard]] bool pause(const Pause& order);
  void resume();
  void generate();

  // These are in transfer.cpp.
  /// Carries out `connect` or `handshake`.
  [[nodiscard]] bool set_up_connection(Work& work);
  [[nodiscard]] bool transfer(Work& work);
  void begin_transfer();
  /// If the connection is broken, this aborts it and makes the answer a no.
  [[nodiscard]] bool loses_connection(Work& work);
  void post(Work& work);
  void deliver(Work& work);
  [[nodiscard]] bool round_is_complete() const;
  [[nodiscard]] bool neighbour_has_aborted() const;
  void abort_connection();

  Environment& env_;
  Referee& referee_;
  Servers& servers_;
  View view_;
  bool is_provisional_ = false;
  bool has_exited_ = false;
  bool is_channel_broken_ = false;

  std::optional<Time> join_deadline_;
  bool has_asked_who_is_absent_ = false;
  Time frozen_until_;
  Time stuck_until_;
  Time slow_until_;
  Time trains_until_;
  std::optional<bool> leaves_on_purpose_;

  std::size_t calls_made_ = 0;
  std::optional<Request> call_;
  std::deque<Attempt> requests_;
  bool is_listening_ = false;
  bool has_failed_request_ = false;
  Request request_;              // as announced
  std::optional<Version> held_;  // the committed version that a trainer rank still has whole
  Writes writes_;
  bool resumed_ = false;
  std::optional<Work> work_;
  Communicator* communicator_ = nullptr;
  Writes linked_;  // each parameter has a link of its own, which a handshake must have used
};

}  // namespace weightcast::commit::simulation
