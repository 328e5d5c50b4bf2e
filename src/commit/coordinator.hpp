// Leads all ranks through the phases of an update, and decides how it ends.
#pragma once

#include <map>
#include <optional>
#include <vector>

#include "commit/delta_size_table.hpp"
#include "commit/failure_detector.hpp"
#include "commit/membership.hpp"
#include "commit/messages.hpp"
#include "commit/stats_collector.hpp"
#include "commit/vote.hpp"

namespace weightcast::commit {

/// Has no thread, clock or channel of its own: it is told the time, and fills an outbox.
class Coordinator {
 public:
  /// `rules` and `outbox` must outlive it.
  Coordinator(const Rules& rules, Team team, std::vector<Letter>& outbox);
  Coordinator(const Coordinator&) = delete;
  Coordinator& operator=(const Coordinator&) = delete;
  ~Coordinator() = default;

  /// Engines are admitted through it, between attempts.
  [[nodiscard]] Membership& membership() { return membership_; }

  void announce(Attempt attempt, Request request, Time now);

  void hear(int from, const Answer& answer, Time now);
  void hear(int from, const Heartbeat& heartbeat, Time now);
  void hear(int from, const AbortRequest& withdrawal, Time now);
  void hear(int from, const Leave& farewell, Time now);
  void hear_of_death(int rank, Time now);

  void tick(Time now);
  void overlook(Time::duration gap, Time now) { detector_.overlook(gap, now); }

 private:
  [[nodiscard]] const Team& team() const { return membership_.team(); }
  [[nodiscard]] bool is_among_trainers() const { return request_.is_among_trainers(); }
  [[nodiscard]] bool takes_part(int rank) const;
  [[nodiscard]] std::vector<int> participants() const;
  [[nodiscard]] bool is_current(int from, Stamp stamp) const;

  void begin_run(Time now);
  void give_order(Phase phase, Time now);
  /// With what that rank needs of the answers to earlier ones.
  [[nodiscard]] Order order_for(int rank, const std::map<int, std::uint64_t>& steps) const;
  void advance(Time now);
  [[nodiscard]] std::optional<Diagnosis> find_objection() const;
  /// Notes the tensors whose replicas differ. Says whether it had to start over, so that one
  /// replica alone sends them.
  bool mind_replicas(Time now);
  void start_over(Outcome interim, Time now);
  [[nodiscard]] Phase next_phase() const;

  [[nodiscard]] Diagnosis judge_withdrawal(int from, const Fault& fault, Time now) const;
  void mind_departures(Time now);
  /// Drops the culprits and goes on if it may, and otherwise ends the attempt.
  void act_on(Diagnosis diagnosis, Time now);
  void conclude(std::optional<Fault> fault, Time now);
  [[nodiscard]] Outcome outcome_with(std::optional<Fault> fault) const;
  void tell_all(const Message& message);

  const Rules& rules_;
  std::vector<Letter>& outbox_;
  Membership membership_;
  FailureDetector detector_;
  StatsCollector stats_;
  DeltaSizeTable delta_sizes_;

  bool running_ = false;
  Request request_;
  Stamp stamp_;
  Phase phase_ = Phase::prepare;
  bool may_start_over_ = false;
  OptionalPhases optional_;
  Answers answers_;      // to the present order
  Answers invitations_;  // to `invite`, until `connect` passes them on
  std::vector<std::string> diverged_;
  std::size_t awaited_ = 0;
  Time last_pulse_;

  std::map<Attempt, Fault> doomed_;  // attempts that a rank gave up on before they began
};

}  // namespace weightcast::commit
