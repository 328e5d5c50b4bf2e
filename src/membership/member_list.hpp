// Who is in the job, as the coordinator decides it.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <utility>
#include <vector>

#include "membership/messages.hpp"

namespace weightcast::membership {

enum class Departure : std::uint8_t { on_purpose, closed, died };
constexpr Departure last_enumerator(Departure /*unused*/) { return Departure::died; }

/// A fault, and the ranks without which it would not have happened, if any are known.
struct Diagnosis {
  Fault fault;
  std::vector<int> culprits = {};
  /// If set, the culprits count as unreachable, whatever the fault's kind.
  bool counts_as_loss = false;
};

struct Drop {
  std::optional<int> engine_number;
  std::vector<int> ranks;
  std::string reason;
};
auto fields(Is<Drop> auto& it) { return std::tie(it.engine_number, it.ranks, it.reason); }

enum class Tenure : std::uint8_t { provisional, confirmed };

/// What the member list knows of one engine.
struct Standing {
  bool is_provisional = false;
  bool is_set_aside = false;
  bool has_departed = false;  ///< true if any of its ranks has
};

/// Engines come and go with all of their ranks, and each change begins an epoch.
class MemberList {
 public:
  MemberList(View first, std::optional<int> min_engines)
      : view_(std::move(first)), min_engines_(min_engines) {}

  [[nodiscard]] const View& view() const { return view_; }

  /// Adds an engine between attempts, in the place of any with its number. The engine is
  /// provisional until `confirm_engines`, and any fault of its own is then a reason to drop it.
  void admit(const View& engine);
  /// Call it only together with `admit`, whose new epoch makes every rank connect again.
  void switch_to(Transport transport) { view_.transport = transport; }
  /// Makes the provisional engines permanent, except those that are set aside.
  void confirm_engines();
  /// Tells ranks, which need not be members, that the job goes on without them.
  void evict(const std::vector<int>& ranks, const Fault& fault);
  /// Drops an engine whatever `min_engines` says.
  void drop(int engine, const Fault& fault);
  /// Drops an engine between attempts, and leaves it out of the next report.
  void remove(int engine);
  /// Takes the engines with that tenure out of the view, until `take_back`. They remain members,
  /// and are not told. None of them may be in the trainer's ranks.
  void set_aside(Tenure tenure);
  void take_back();
  /// Begins an epoch in which only the lowest rank of each of these sets sends.
  void pin(const std::set<ReplicaSet>& sets);

  /// Ignores a rank that is not a member.
  void note_departure(int rank, Departure how);
  [[nodiscard]] const std::map<int, Departure>& departed() const { return departed_; }

  [[nodiscard]] int count_confirmed() const;
  /// Whether some fault could make the job drop an engine that has not departed.
  [[nodiscard]] bool may_drop_any() const { return min_engines_ || !provisional_.empty(); }
  [[nodiscard]] bool is_provisional(int rank) const;
  [[nodiscard]] bool has_provisional() const { return !provisional_.empty(); }
  /// Every engine that has a number, by that number, whether it is set aside or not.
  [[nodiscard]] std::map<int, Standing> standings() const;
  /// Drops the culprits' engines if the rules allow it, and returns whether it did. If the
  /// diagnosis names no culprits, the provisional engines are blamed.
  bool try_to_drop(const Diagnosis& diagnosis);

  /// These three give what has happened since they were last called.
  [[nodiscard]] std::vector<Outgoing<Fault>> take_evictions() {
    return std::exchange(evictions_, {});
  }
  [[nodiscard]] std::vector<Drop> take_dropped() { return std::exchange(dropped_, {}); }
  /// Engines that are set aside are kept for a later call.
  [[nodiscard]] std::vector<int> take_joined();

 private:
  [[nodiscard]] bool is_expendable(int engine, const Diagnosis& diagnosis) const;

  View view_;
  std::optional<View> aside_;
  bool are_confirmed_aside_ = false;
  std::optional<int> min_engines_;
  std::set<int> provisional_;  // engines
  std::map<int, Departure> departed_;
  std::vector<Outgoing<Fault>> evictions_;
  std::vector<Drop> dropped_;
  std::vector<int> joined_;
};

}  // namespace weightcast::membership
