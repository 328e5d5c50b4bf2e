#include "commit/membership.hpp"

#include <algorithm>
#include <utility>

#include "base/text.hpp"

namespace weightcast::commit {

Membership::Membership(const Rules& rules, Team team, std::vector<Letter>& outbox)
    : rules_(rules), team_(std::move(team)), outbox_(outbox) {
  for (const int rank : team_.ranks()) {
    confirm(rank);
  }
}

void Membership::admit(const std::map<int, Mate>& engine, Bytes record) {
  const auto& [first, mate] = *engine.begin();
  if (const std::optional<int> number = mate.engine_number) {
    const auto namesake = std::ranges::find(
        team_.mates, number, [](const auto& other) { return other.second.engine_number; });
    if (namesake != team_.mates.end()) {
      drop(namesake->second.engine.value_or(namesake->first),
           {Fault::Kind::lost, namesake->first,
            text("rank ", first, " on ", mate.host, " has joined as engine ", *number,
                 " in its place")});
    }
    joined_.push_back(*number);
  }
  team_.mates.insert(engine.begin(), engine.end());
  ++team_.epoch;
  on_probation_.insert(mate.engine.value_or(first));
  records_.push_back(std::move(record));
}

void Membership::dismiss(const std::vector<int>& ranks, const Fault& fault) {
  for (const int rank : ranks) {
    outbox_.emplace_back(
        rank,
        Evict{{Fault::Kind::dropped, fault.rank,
               text("the job goes on without rank ", rank,
                    " and its engine, which must join afresh to serve again: ", fault.message)}});
    departed_.erase(rank);
  }
}

void Membership::pin(const std::set<ReplicaSet>& sets) {
  team_.pinned.insert(team_.pinned.end(), sets.begin(), sets.end());
  ++team_.epoch;
}

/// Obituaries come for dropped ranks too. A rank that waits to be admitted is not heard until it
/// is.
void Membership::note_departure(int rank, Departure how) {
  if (team_.has(rank)) {
    departed_.emplace(rank, how);
  }
}

std::optional<Diagnosis> Membership::find_departed(Phase phase, bool trainers_only) const {
  Diagnosis diagnosis;
  std::vector<std::string> news;
  for (const auto& [rank, how] : departed_) {
    if (!trainers_only || team_.trains(rank)) {
      diagnosis.culprits.push_back(rank);
      news.push_back(team_.name(rank) + (how == Departure::died ? " has died" : " has left"));
    }
  }
  if (news.empty()) {
    return std::nullopt;
  }
  diagnosis.fault = {Fault::Kind::lost, diagnosis.culprits.front(),
                     text(abridged(news), ", and was missed while ", doing(phase))};
  return diagnosis;
}

bool Membership::may_drop_any() const { return rules_.min_engines || !on_probation_.empty(); }

bool Membership::is_on_probation(int rank) const {
  const std::optional<int> engine = team_.mates.at(rank).engine;
  return engine && on_probation_.contains(*engine);
}

bool Membership::try_to_drop(const Diagnosis& diagnosis) {
  const Fault::Kind kind = diagnosis.fault.kind;
  std::set<int> engines;
  if (diagnosis.culprits.empty() && diagnosis.fault.stalls_others()) {
    engines = on_probation_;
  }
  for (const int rank : diagnosis.culprits) {
    const std::optional<int> engine = team_.mates.at(rank).engine;
    if (!engine || !is_expendable(*engine, kind)) {
      return false;
    }
    engines.insert(*engine);
  }
  if (engines.empty() ||
      team_.count_engines() - std::ssize(engines) < rules_.min_engines.value_or(1)) {
    return false;
  }
  for (const int engine : engines) {
    drop(engine, diagnosis.fault);
  }
  return true;
}

std::optional<Charter> Membership::charter_for(int rank) const {
  const auto found = knowledge_.find(rank);
  const Knowledge known = found == knowledge_.end() ? Knowledge() : found->second;
  if (known.epoch == team_.epoch) {
    return std::nullopt;
  }
  return Charter{team_, {records_.begin() + known.records, records_.end()}, known.records};
}

void Membership::confirm(int rank) {
  knowledge_[rank] = {team_.epoch, static_cast<std::uint32_t>(records_.size())};
}

void Membership::report_changes(UpdateStats& stats) {
  stats.dropped = std::exchange(dropped_, {});
  stats.joined = std::exchange(joined_, {});
}

/// A veteran's own error is no reason: a NaN, say, would be met by one engine after another.
bool Membership::is_expendable(int engine, Fault::Kind kind) const {
  const std::vector<int> ranks = team_.ranks_of(engine);
  const auto left_on_purpose = [&](int rank) {
    return departed_.contains(rank) && departed_.at(rank) == Departure::on_purpose;
  };
  if (std::ranges::any_of(ranks, [&](int rank) { return team_.trains(rank); })) {
    return false;
  }
  const bool is_lost = kind == Fault::Kind::lost || kind == Fault::Kind::stalled;
  return on_probation_.contains(engine) || std::ranges::any_of(ranks, left_on_purpose) ||
         (is_lost && rules_.min_engines);
}

void Membership::drop(int engine, const Fault& fault) {
  const std::vector<int> ranks = team_.ranks_of(engine);
  const std::optional<int> number = team_.mates.at(ranks.front()).engine_number;
  dismiss(ranks, fault);
  for (const int rank : ranks) {
    team_.mates.erase(rank);
    knowledge_.erase(rank);
  }
  ++team_.epoch;
  on_probation_.erase(engine);
  std::erase(joined_, number);
  dropped_.push_back({number, ranks, fault.message});
}

}  // namespace weightcast::commit
