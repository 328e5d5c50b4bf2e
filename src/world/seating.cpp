#include "world/seating.hpp"

#include <algorithm>
#include <span>

#include "base/limits.hpp"
#include "base/text.hpp"

namespace weightcast::world {
namespace {

/// For the ranks of the trainer, or of one engine.
void inspect_group(std::span<const Applicant> group, Seating& seating) {
  for (std::size_t i = 1; i < group.size() && !seating.conflict; ++i) {
    seating.conflict = conflict_between(group[i - 1], group[i]);
  }
  const auto rank_of = [](const Applicant& applicant) { return applicant.seat.rank; };
  Seat seat = group.front().seat;
  for (seat.rank = 0; seat.rank < seat.size; ++seat.rank) {
    if (!std::ranges::binary_search(group, seat.rank, {}, rank_of)) {
      seating.absent.push_back(seat.name());
    }
  }
}

}  // namespace

std::string Seat::name() const {
  return engine ? text("rank ", rank, " of engine ", *engine) : text("trainer rank ", rank);
}

std::optional<std::string> Seat::flaw() const {
  if (size < 1 || size > kMaxRanks) {
    return text(name(), " gives a size of ", size, "; it must be from 1 to ", kMaxRanks);
  }
  if (rank < 0 || rank >= size) {
    return text("there is no ", name(), " at a size of ", size, "; ranks count from 0");
  }
  if (engine && *engine < 0) {
    return text("there is no engine ", *engine, "; an engine's number is 0 or more");
  }
  if (!engine && engines < 0) {
    return text(name(), " gives engines = ", engines, "; it must be 0 or more");
  }
  return std::nullopt;
}

std::optional<std::string> conflict_between(const Applicant& first, const Applicant& second) {
  const auto& [engine, rank, size, engines] = first.seat;
  if (second.seat.rank == rank) {
    return text("two processes joined as ", first.seat.name(), ", on ", first.host, " and on ",
                second.host, "; give each its own rank, and each engine its own number");
  }
  if (second.seat.size != size) {
    return text(first.seat.name(), " gives a size of ", size, ", but ", second.seat.name(),
                " gives ", second.seat.size);
  }
  if (second.seat.engines != engines) {
    return text(first.seat.name(), " gives engines = ", engines, ", but ", second.seat.name(),
                " gives ", second.seat.engines);
  }
  return std::nullopt;
}

Seating arrange(std::vector<Applicant> applicants) {
  std::ranges::sort(applicants, {}, [](const Applicant& applicant) {
    return std::tie(applicant.seat.engine, applicant.seat.rank, applicant.host);
  });
  Seating seating{std::move(applicants)};
  const Roster& roster = seating.roster;

  std::vector<std::string> engines;
  for (auto first = roster.begin(); first != roster.end();) {
    const std::optional<int> engine = first->seat.engine;
    const auto last = std::find_if(
        first, roster.end(), [&](const Applicant& other) { return other.seat.engine != engine; });
    inspect_group({first, last}, seating);
    if (engine) {
      engines.push_back(text("engine ", *engine));
    }
    first = last;
  }

  const int wanted = roster.front().seat.engines;
  if (std::ssize(engines) < wanted) {
    seating.absent.push_back(
        text(wanted - std::ssize(engines), " of ", wanted, " engines",
             engines.empty() ? "" : text(" (there is word from ", abridged(engines), ")")));
  } else if (std::ssize(engines) > wanted && !seating.conflict) {
    seating.conflict =
        text("the trainer gives engines = ", wanted, ", but more came: ", abridged(engines));
  }
  return seating;
}

std::optional<std::string> obstacle_to_connecting(const Roster& roster) {
  const auto local = std::ranges::find_if(roster, &Applicant::is_local);
  if (local == roster.end()) {
    return std::nullopt;
  }
  const auto remote = std::ranges::find_if(
      roster, [&](const Applicant& other) { return other.host != local->host; });
  if (remote == roster.end()) {
    return std::nullopt;
  }
  return text(local->seat.name(), " is on ", local->host, " and ", remote->seat.name(), " is on ",
              remote->host,
              ", which cannot reach a loopback address there; when joining, give every rank the "
              "`address` at which the others reach its host");
}

}  // namespace weightcast::world
