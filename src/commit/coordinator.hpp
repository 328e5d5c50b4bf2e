// The coordinator of the two-phase commit. It leads all ranks through the phases of an attempt, and
// decides how the attempt ends.
#pragma once

#include <functional>
#include <map>
#include <optional>
#include <set>
#include <utility>
#include <vector>

#include "commit/delta_size_table.hpp"
#include "commit/failure_detector.hpp"
#include "commit/stats_collector.hpp"

namespace weightcast::commit {

/// A server has failed a step, or has not finished it in time.
struct ServerFailure {
  int engine = 0;  ///< its number
  std::string message;
  bool may_drop = true;
};

/// The coordinator has no thread, clock or channel of its own. Its caller passes in the time, and
/// sends what it puts in the outbox.
class Coordinator {
 public:
  /// `rules` and `outbox` must outlive it.
  Coordinator(const Rules& rules, View first, std::vector<Outgoing>& outbox);
  Coordinator(const Coordinator&) = delete;
  Coordinator& operator=(const Coordinator&) = delete;
  ~Coordinator() = default;

  /// The caller admits engines through this list, between attempts.
  [[nodiscard]] membership::MemberList& members() { return members_; }
  /// Puts the evictions that the member list has decided into the outbox.
  void send_evictions();
  /// Says, between attempts, that a server's workers are the engine with this number.
  void name_server(int engine, std::string name) { servers_[engine] = std::move(name); }
  /// The version that every confirmed engine holds, or nothing if the weights are torn or unknown.
  [[nodiscard]] std::optional<Version> version() const;

  Attempt announce(Request request, Time now);

  void hear(int from, const Answer& answer, Time now);
  void hear(int from, const Heartbeat& heartbeat, Time now);
  void hear(int from, const AbortRequest& abort, Time now);
  void hear(int from, const Ping& ping, Time now);
  void hear(int from, const Leave& leave, Time now);
  void hear_server_failures(const std::vector<ServerFailure>& failures, Time now);

  /// Call it throughout a call. Before the announcement, its heartbeats keep the other trainer
  /// ranks from timing out.
  void tick(Time now);
  void excuse_freeze(Time::duration gap, Time now) { detector_.excuse_freeze(gap, now); }

 private:
  /// The only record of the state of the engines' weights.
  enum class Weights : std::uint8_t { unknown, torn, whole };

  [[nodiscard]] const View& view() const { return members_.view(); }
  [[nodiscard]] bool is_worker(const membership::Member& member) const;
  /// Whether the rank gets the attempt's heartbeats and outcomes now.
  [[nodiscard]] bool is_engaged(int rank) const;
  /// Whether the attempt waits for the rank. An engaged rank is needed unless it only gets the
  /// result of a gather.
  [[nodiscard]] bool is_needed(int rank) const;
  [[nodiscard]] bool has_part(int rank, Phase phase) const;
  [[nodiscard]] std::vector<int> ranks_where(const std::function<bool(int)>& condition) const;
  /// Whether a message from that rank about that attempt still matters.
  [[nodiscard]] bool is_current(int from, Attempt attempt) const;

  /// Why the call that has just been announced must fail at once, if it must.
  [[nodiscard]] std::optional<Fault> find_early_failure();
  [[nodiscard]] std::optional<Fault> find_obstacle() const;
  /// Sets aside the engines that have no part in the call. A catch-up involves only provisional
  /// engines, and only a full update involves both provisional and confirmed ones.
  void choose_engines();
  void begin_run(Time now);
  void begin_phase(Phase phase, Time now);
  void give_orders(const std::vector<int>& ranks);
  void advance(Time now);
  /// Returns true if some rank needs the untrained tensors, so that all have to prepare again.
  bool handle_untrained(Time now);
  [[nodiscard]] std::optional<Diagnosis> find_objection();
  /// Notes the tensors whose replicas differ. Returns true if it had to start over, so that one
  /// replica alone sends them.
  bool handle_divergence(Time now);
  void choose_optional_phases();
  void note_end_of_phase();

  void excuse_unasked_workers(Time now);
  [[nodiscard]] Diagnosis judge_abort(int from, const Fault& fault, Time now) const;
  /// Whether the fault is a worker's report that its server cannot go on. That is treated like a
  /// failed request to the server.
  [[nodiscard]] bool is_withdrawal(int rank, const Fault& fault) const;
  [[nodiscard]] std::optional<Diagnosis> find_departed() const;
  void handle_departures(Time now);
  /// Drops the culprits and goes on if it may, and otherwise ends the attempt.
  void act_on(Diagnosis diagnosis, Time now);
  void start_over(Outcome interim, Time now);
  void fail(Diagnosis diagnosis, Time now);
  void release_workers(Outcome outcome, Time now);
  void conclude(Outcome outcome, Time now);
  [[nodiscard]] Outcome outcome_with(const std::optional<Fault>& fault) const;
  void tell_all(Message message);

  const Rules& rules_;
  std::vector<Outgoing>& outbox_;
  membership::MemberList members_;
  FailureDetector detector_;
  std::map<int, membership::Epoch> confirmed_;  // the last view that each rank has adopted
  std::map<int, std::string> servers_;          // those of the Rules, and those added since
  Weights weights_ = Weights::unknown;
  Version version_ = 0;  // of whole weights
  /// The calls that each rank has given up before they were announced.
  std::multimap<int, std::pair<Request, Fault>> aborted_early_;
  Time last_heartbeat_;
  Time next_judgement_;

  // These are for one attempt.
  bool is_running_ = false;
  Request request_;
  Stamp stamp_;
  StatsCollector stats_;
  bool may_start_over_ = false;
  bool sends_untrained_ = false;
  bool are_workers_engaged_ = false;
  bool are_servers_touched_ = false;
  bool is_written_ = false;
  bool is_committed_ = false;
  std::optional<Outcome> failure_;  // while the servers recover from it

  // These are for one run through the phases. An attempt that starts over has several.
  Course course_;
  Phase phase_ = Phase::prepare;
  std::set<int> awaited_;
  Answers answers_;   // in the present phase
  Answers prepared_;  // in both phases that prepare
  DeltaSizeTable delta_sizes_;
  std::vector<std::string> diverged_;
};

}  // namespace weightcast::commit
