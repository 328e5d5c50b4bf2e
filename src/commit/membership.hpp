// Who is in the job, as the coordinator decides it.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <vector>

#include "commit/messages.hpp"

namespace weightcast::commit {

enum class Departure : std::uint8_t { on_purpose, closed, died };

/// Engines come and go whole, and each change begins an epoch.
class Membership {
 public:
  /// `rules` and `outbox` must outlive it.
  Membership(const Rules& rules, Team team, std::vector<Letter>& outbox);

  [[nodiscard]] const Team& team() const { return team_; }

  /// Adds an engine between attempts, in the place of any with its number. Every rank will get
  /// `record`. Until `end_probation`, any fault of the engine's is a reason to drop it.
  void admit(const std::map<int, Mate>& engine, Bytes record);
  void end_probation() { on_probation_.clear(); }
  /// Tells ranks, which need not be members, that the job goes on without them.
  void dismiss(const std::vector<int>& ranks, const Fault& fault);

  /// Begins an epoch in which only the lowest rank of each of these sets sends.
  void pin(const std::set<ReplicaSet>& sets);

  void note_departure(int rank, Departure how);
  /// Against the members, or only the trainer's, that have gone.
  [[nodiscard]] std::optional<Diagnosis> find_departed(Phase phase, bool trainers_only) const;

  /// Whether some fault could make the job drop an engine that is still there.
  [[nodiscard]] bool may_drop_any() const;
  [[nodiscard]] bool is_on_probation(int rank) const;
  /// Drops the culprits' engines if the rules allow it, and says whether they did. A verdict with
  /// no culprits falls on the engines that are on probation.
  bool try_to_drop(const Diagnosis& diagnosis);

  /// What a rank lacks of the present epoch, until it confirms that it has it.
  [[nodiscard]] std::optional<Charter> charter_for(int rank) const;
  void confirm(int rank);

  /// Moves the changes since the last call into the account.
  void report_changes(UpdateStats& stats);

 private:
  struct Knowledge {
    std::optional<Epoch> epoch = std::nullopt;
    std::uint32_t records = 0;
  };

  [[nodiscard]] bool is_expendable(int engine, Fault::Kind kind) const;
  void drop(int engine, const Fault& fault);

  const Rules& rules_;
  Team team_;
  std::vector<Letter>& outbox_;

  std::vector<Bytes> records_;
  std::map<int, Knowledge> knowledge_;
  std::set<int> on_probation_;  // engines
  std::map<int, Departure> departed_;
  std::vector<Drop> dropped_;
  std::vector<int> joined_;
};

}  // namespace weightcast::commit
