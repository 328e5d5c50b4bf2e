#include "world/waiting_room.hpp"

#include <algorithm>
#include <map>
#include <ranges>

#include "base/text.hpp"

namespace weightcast::world {
namespace {

bool is_complete(const std::vector<const Guest*>& engine) {
  return std::ssize(engine) == engine.front()->applicant.seat.size;
}

/// For two seats of one engine.
bool contend(const Seat& first, const Seat& second) {
  return first.size != second.size || first.rank == second.rank;
}

std::string replacement_of(const Applicant& loser, const Applicant& winner) {
  return text(loser.seat.name(), " on ", loser.host, " has been replaced by a process on ",
              winner.host, "; unless that was a restart, give each engine its own number");
}

}  // namespace

std::vector<WaitingRoom::Eviction> WaitingRoom::enter(const Applicant& applicant) {
  const Seat& seat = applicant.seat;
  Engine mates;
  for (const Guest& guest : guests_) {
    if (guest.applicant.seat.engine == seat.engine) {
      mates.push_back(&guest);
    }
  }

  // A process that has only just started is the other's replacement, whichever came here first.
  for (const Guest* mate : mates) {
    const Applicant& holder = mate->applicant;
    if (applicant.is_returning && !holder.is_returning && contend(holder.seat, seat)) {
      return {{applicant.id, replacement_of(applicant, holder)}};
    }
  }

  std::optional<std::string> conflict;
  for (const Guest* mate : mates) {
    if (!is_complete(mates) && mate->applicant.seat.rank != seat.rank && !conflict) {
      conflict = conflict_between(mate->applicant, applicant);
    }
  }
  std::vector<Eviction> evictions;
  for (const Guest* mate : mates) {
    if (contend(mate->applicant.seat, seat)) {
      evictions.push_back(
          {mate->applicant.id, conflict.value_or(replacement_of(mate->applicant, applicant))});
    }
  }

  for (const Eviction& eviction : evictions) {
    leave(eviction.id);
  }
  if (conflict) {
    evictions.push_back({applicant.id, *conflict});
  } else {
    guests_.push_back({applicant});
  }
  return evictions;
}

void WaitingRoom::leave(std::uint64_t id) {
  std::erase_if(guests_, [&](const Guest& guest) { return guest.applicant.id == id; });
}

Guest* WaitingRoom::find(std::uint64_t id) {
  const auto found =
      std::ranges::find(guests_, id, [](const Guest& guest) { return guest.applicant.id; });
  return found == guests_.end() ? nullptr : &*found;
}

std::vector<Applicant> WaitingRoom::pick(int engines) const {
  std::vector<Engine> all = this->engines();
  std::ranges::stable_partition(all, is_complete);
  all.resize(std::min<std::size_t>(all.size(), engines));
  std::vector<Applicant> picked;
  for (const Engine& engine : all) {
    for (const Guest* guest : engine) {
      picked.push_back(guest->applicant);
    }
  }
  return picked;
}

std::vector<std::vector<Guest>> WaitingRoom::take_introduced() {
  const auto is_introduced = [](const Guest* guest) { return guest->introduction.has_value(); };
  std::vector<std::vector<Guest>> taken;
  for (const Engine& engine : engines()) {
    if (is_complete(engine) && std::ranges::all_of(engine, is_introduced)) {
      std::ranges::transform(engine, std::back_inserter(taken.emplace_back()),
                             [](const Guest* guest) { return *guest; });
    }
  }
  for (const Guest& guest : std::views::join(taken)) {
    leave(guest.applicant.id);
  }
  return taken;
}

std::vector<WaitingRoom::Engine> WaitingRoom::engines() const {
  std::map<std::optional<int>, Engine> by_number;
  for (const Guest& guest : guests_) {
    by_number[guest.applicant.seat.engine].push_back(&guest);
  }
  const auto engines = std::views::values(by_number);
  return {engines.begin(), engines.end()};
}

}  // namespace weightcast::world
