#include "membership/seating.hpp"

#include <algorithm>
#include <set>

#include "base/text.hpp"

namespace weightcast::membership {
namespace {

using Peers = std::vector<ApplicantId>;

/// The applicants of the trainer, and of each engine, sorted by their ranks within it.
std::map<std::optional<int>, Peers> sort_by_engine(const Applicants& applicants) {
  std::map<std::optional<int>, Peers> groups;
  for (const auto& [id, member] : applicants) {
    groups[member.seat.engine].push_back(id);
  }
  for (auto& [engine, ids] : groups) {
    std::ranges::stable_sort(ids, {}, [&](ApplicantId id) { return applicants.at(id).seat.rank; });
  }
  return groups;
}

bool is_complete(const Applicants& applicants, const Peers& group) {
  return std::ssize(group) == applicants.at(group.front()).seat.size;
}

/// Returns why the seats of two ranks of the trainer, or of one engine, conflict, or nothing if
/// they do not.
std::optional<std::string> conflict_between(const Member& first, const Member& second) {
  if (second.seat.rank == first.seat.rank) {
    return text("two processes joined as ", first.seat.name(), ", on ", first.host, " and on ",
                second.host, "; give each its own rank, and each engine its own number");
  }
  if (second.seat.size != first.seat.size) {
    return text(first.seat.name(), " gives a size of ", first.seat.size, ", but ",
                second.seat.name(), " gives ", second.seat.size);
  }
  if (second.seat.engines != first.seat.engines) {
    return text(first.seat.name(), " gives engines = ", first.seat.engines, ", but ",
                second.seat.name(), " gives ", second.seat.engines);
  }
  return std::nullopt;
}

void seat_group(const Applicants& applicants, const Peers& group, Seating& seating) {
  std::set<int> taken;
  const Member* previous = nullptr;
  for (const ApplicantId id : group) {
    const Member& member = applicants.at(id);
    if (previous != nullptr && !seating.conflict) {
      seating.conflict = conflict_between(*previous, member);
    }
    previous = &member;
    taken.insert(member.seat.rank);
    seating.order.push_back(id);
  }
  Seat seat = applicants.at(group.front()).seat;
  for (seat.rank = 0; seat.rank < seat.size; ++seat.rank) {
    if (!taken.contains(seat.rank)) {
      seating.absent.push_back(seat.name());
    }
  }
}

std::string replacement_of(const Member& loser, const Member& winner) {
  return text(loser.seat.name(), " on ", loser.host, " has been replaced by a process on ",
              winner.host, "; unless that was a restart, give each engine its own number");
}

}  // namespace

Seating arrange(const Applicants& applicants, bool is_elastic) {
  auto groups = sort_by_engine(applicants);
  const Peers trainer = groups.extract(std::nullopt).mapped();
  const int wanted = applicants.at(trainer.front()).seat.engines;
  // Surplus engines are left out from the highest number down, the incomplete ones first.
  for (const bool spares_complete : {true, false}) {
    for (auto it = groups.end();
         is_elastic && it != groups.begin() && std::ssize(groups) > wanted;) {
      if (--it; !spares_complete || !is_complete(applicants, it->second)) {
        it = groups.erase(it);
      }
    }
  }

  Seating seating;
  seat_group(applicants, trainer, seating);
  std::vector<std::string> engines;
  for (const auto& [engine, group] : groups) {
    seat_group(applicants, group, seating);
    engines.push_back(text("engine ", engine.value_or(0)));
  }
  if (std::ssize(engines) < wanted) {
    seating.absent.push_back(text(
        wanted - std::ssize(engines), " of ", wanted, " engines",
        engines.empty() ? "" : text(" (so far, ranks have come from ", abridged(engines), ")")));
  } else if (std::ssize(engines) > wanted && !seating.conflict) {
    seating.conflict =
        text("the trainer gives engines = ", wanted, ", but more came: ", abridged(engines));
  }
  return seating;
}

std::vector<Peers> complete_engines(const Applicants& applicants) {
  std::vector<Peers> engines;
  for (auto& [engine, group] : sort_by_engine(applicants)) {
    if (engine && is_complete(applicants, group)) {
      std::ranges::sort(engines.emplace_back(std::move(group)));
    }
  }
  return engines;
}

bool has_precedence(ApplicantId first_id, const Member& first, ApplicantId second_id,
                    const Member& second) {
  return std::pair(!first.seat.is_returning, first_id) >
         std::pair(!second.seat.is_returning, second_id);
}

std::map<ApplicantId, std::string> find_displaced(const Applicants& applicants,
                                                  ApplicantId newcomer) {
  const Member& member = applicants.at(newcomer);
  Peers others;
  for (const auto& [id, other] : applicants) {
    if (id != newcomer && member.seat.engine && other.seat.engine == member.seat.engine) {
      others.push_back(id);
    }
  }
  std::map<ApplicantId, std::string> displaced;
  std::optional<std::string> conflict;
  for (const ApplicantId id : others) {
    const Member& other = applicants.at(id);
    if (other.seat.size == member.seat.size && other.seat.rank != member.seat.rank) {
      continue;
    }
    // Ranks that disagree on the size of an incomplete engine may belong to one launch.
    if (other.seat.rank != member.seat.rank && !is_complete(applicants, others) &&
        other.seat.is_returning == member.seat.is_returning) {
      conflict = conflict_between(other, member);
    } else if (has_precedence(id, other, newcomer, member)) {
      return {{newcomer, replacement_of(member, other)}};
    }
    displaced[id] = replacement_of(other, member);
  }
  if (conflict) {
    displaced[newcomer];
    std::ranges::for_each(displaced, [&](auto& it) { it.second = *conflict; });
  }
  return displaced;
}

}  // namespace weightcast::membership
