// Who sits where in a World that is made over a store. Nothing here waits or talks.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <tuple>
#include <vector>

#include "base/codec.hpp"

namespace weightcast::world {

struct Seat {
  std::optional<int> engine;  ///< none for the trainer's ranks
  int rank = 0;
  int size = 1;
  int engines = 0;  ///< that the trainer waits for

  [[nodiscard]] bool leads() const { return !engine && rank == 0; }
  /// "trainer rank 2", or "rank 0 of engine 3".
  [[nodiscard]] std::string name() const;
  /// Why nobody could sit here, if so.
  [[nodiscard]] std::optional<std::string> flaw() const;
};

struct Applicant {
  std::uint64_t id = 0;
  Seat seat;
  std::string host;
  bool is_local = false;      ///< its transport listens where no other host can reach it
  bool is_returning = false;  ///< it was with an earlier trainer
};

auto fields(Is<Seat> auto& it) { return std::tie(it.engine, it.rank, it.size, it.engines); }
auto fields(Is<Applicant> auto& it) {
  return std::tie(it.id, it.seat, it.host, it.is_local, it.is_returning);
}

/// Applicants in the order of their ranks in the World: the trainer's, and then each engine's.
using Roster = std::vector<Applicant>;

struct Seating {
  Roster roster;
  /// Why these applicants can never make a World, whoever else comes.
  std::optional<std::string> conflict = std::nullopt;
  std::vector<std::string> absent = {};
};

/// Why two ranks of the trainer, or of one engine, cannot both be right, if so.
[[nodiscard]] std::optional<std::string> conflict_between(const Applicant& first,
                                                          const Applicant& second);

/// Trainer rank 0 is among the applicants.
[[nodiscard]] Seating arrange(std::vector<Applicant> applicants);

/// Why the ranks' transports cannot all reach one another, if so.
[[nodiscard]] std::optional<std::string> obstacle_to_connecting(const Roster& roster);

}  // namespace weightcast::world
