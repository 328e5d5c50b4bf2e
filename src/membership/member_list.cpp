#include "membership/member_list.hpp"

#include <algorithm>

#include "base/text.hpp"

namespace weightcast::membership {

void MemberList::admit(const View& engine) {
  const auto& [first, member] = *engine.members.begin();
  if (const std::optional<int> number = member.engine_number) {
    if (const std::optional<int> namesake = view_.find_engine(number)) {
      drop(*namesake,
           {Fault::Kind::lost, *namesake,
            text(engine.name(first), " has joined as engine ", *number, " in its place")});
    }
    joined_.push_back(*number);
  }
  view_.merge(engine);
  ++view_.epoch;
  provisional_.insert(first);
}

void MemberList::evict(const std::vector<int>& ranks, const Fault& fault) {
  for (const int rank : ranks) {
    const std::string message =
        text("the job goes on without rank ", rank,
             " and its engine, which must join afresh to serve again: ", fault.message);
    evictions_.push_back({{rank}, {Fault::Kind::dropped, fault.rank, message}});
    departed_.erase(rank);
  }
}

void MemberList::drop(int engine, const Fault& fault) {
  const std::vector<int> ranks = view_.ranks_of(engine);
  const std::optional<int> number = view_.members.at(engine).engine_number;
  evict(ranks, fault);
  view_.remove(ranks);
  ++view_.epoch;
  provisional_.erase(engine);
  std::erase(joined_, number);
  dropped_.push_back({number, ranks, fault.message});
}

void MemberList::remove(int engine) {
  drop(engine, {Fault::Kind::lost, engine, "the trainer has removed it"});
  dropped_.pop_back();
}

void MemberList::confirm_engines() {
  std::erase_if(provisional_, [&](int engine) { return view_.has(engine); });
}

void MemberList::set_aside(Tenure tenure) {
  std::vector<int> leaving;
  std::vector<int> staying;
  for (const auto& [rank, member] : view_.members) {
    const bool leaves = member.engine && is_provisional(rank) == (tenure == Tenure::provisional);
    (leaves ? leaving : staying).push_back(rank);
  }
  aside_.emplace(view_).remove(staying);
  are_confirmed_aside_ = tenure == Tenure::confirmed;
  view_.remove(leaving);
  ++view_.epoch;
}

void MemberList::take_back() {
  if (const std::optional<View> aside = std::exchange(aside_, std::nullopt)) {
    view_.merge(*aside);
    are_confirmed_aside_ = false;
    ++view_.epoch;
  }
}

void MemberList::pin(const std::set<ReplicaSet>& sets) {
  view_.pinned.insert(view_.pinned.end(), sets.begin(), sets.end());
  ++view_.epoch;
}

void MemberList::note_departure(int rank, Departure how) {
  if (view_.has(rank) || (aside_ && aside_->has(rank))) {
    departed_.emplace(rank, how);
  }
}

bool MemberList::is_provisional(int rank) const {
  const std::optional<int> engine = view_.members.at(rank).engine;
  return engine && provisional_.contains(*engine);
}

std::map<int, Standing> MemberList::standings() const {
  std::map<int, Standing> standings;
  const auto add = [&](const View& view, bool is_set_aside) {
    for (const auto& [rank, member] : view.members) {
      if (member.engine_number) {
        Standing& standing = standings[*member.engine_number];
        standing.is_provisional = provisional_.contains(member.engine.value());
        standing.is_set_aside = is_set_aside;
        standing.has_departed |= departed_.contains(rank);
      }
    }
  };
  add(view_, false);
  if (aside_) {
    add(*aside_, true);
  }
  return standings;
}

int MemberList::count_confirmed() const {
  const int all = view_.count_engines() + (aside_ ? aside_->count_engines() : 0);
  return all - static_cast<int>(provisional_.size());
}

std::vector<int> MemberList::take_joined() {
  std::vector<int> joined = std::exchange(joined_, {});
  std::erase_if(joined, [&](int number) {
    const bool is_aside = !view_.find_engine(number);
    if (is_aside) {
      joined_.push_back(number);
    }
    return is_aside;
  });
  return joined;
}

bool MemberList::try_to_drop(const Diagnosis& diagnosis) {
  std::set<int> engines;
  if (diagnosis.culprits.empty() && diagnosis.fault.stalls_others()) {
    std::ranges::copy_if(provisional_, std::inserter(engines, engines.end()),
                         [&](int engine) { return view_.has(engine); });
  }
  for (const int rank : diagnosis.culprits) {
    const std::optional<int> engine = view_.members.at(rank).engine;
    if (!engine || (engines.insert(*engine).second && !is_expendable(*engine, diagnosis))) {
      return false;
    }
  }
  const int least = are_confirmed_aside_ ? 0 : min_engines_.value_or(1);
  if (engines.empty() || view_.count_engines() - std::ssize(engines) < least) {
    return false;
  }
  for (const int engine : engines) {
    drop(engine, diagnosis.fault);
  }
  return true;
}

/// An engine is dropped only if it is out of reach, has left, or is still provisional. An error
/// from a healthy engine fails the update instead: a bad weight, such as a NaN, fails on every
/// engine, and dropping would remove them all in turn.
bool MemberList::is_expendable(int engine, const Diagnosis& diagnosis) const {
  const std::vector<int> ranks = view_.ranks_of(engine);
  const auto left_on_purpose = [&](int rank) {
    return departed_.contains(rank) && departed_.at(rank) == Departure::on_purpose;
  };
  if (std::ranges::any_of(ranks, [&](int rank) { return view_.trains(rank); })) {
    return false;
  }
  const Fault::Kind kind = diagnosis.fault.kind;
  const bool is_lost =
      diagnosis.counts_as_loss || kind == Fault::Kind::lost || kind == Fault::Kind::stalled;
  return provisional_.contains(engine) || std::ranges::any_of(ranks, left_on_purpose) ||
         (is_lost && min_engines_);
}

}  // namespace weightcast::membership
