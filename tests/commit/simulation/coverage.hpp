// The faults that a schedule can inject, and the roles that they can hit.
#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <set>
#include <string_view>
#include <tuple>

#include "commit/messages.hpp"

namespace weightcast::commit::simulation {

enum class Injection : std::uint8_t {
  crash,           ///< of which nobody is told
  reported_crash,  ///< which the channel reports
  freeze,
  final_freeze,
  cut,    ///< off the network
  delay,  ///< of one direction between it and the coordinator
  abort,
  breakdown,  ///< of its channel
  leave,
  // These hit an order in progress, `damage` only a transfer, and the last only a phase
  // that uses the transport.
  stuck,
  failure,
  damage,
  broken_connection,
};
inline constexpr int kInjections = static_cast<int>(Injection::broken_connection) + 1;

enum class Role : std::uint8_t { coordinator, trainer, engine, provisional, worker };
inline constexpr int kRoles = static_cast<int>(Role::worker) + 1;

[[nodiscard]] inline std::string_view name_of(Injection injection) {
  constexpr auto kNames = std::to_array<std::string_view>(
      {"crash", "reported crash", "freeze", "final freeze", "cut", "delay", "abort", "breakdown",
       "leave", "stuck", "failure", "damage", "broken connection"});
  return kNames.at(static_cast<std::size_t>(injection));
}

[[nodiscard]] inline std::string_view name_of(Role role) {
  constexpr auto kNames = std::to_array<std::string_view>(
      {"coordinator", "trainer", "engine", "provisional engine", "worker"});
  return kNames.at(static_cast<std::size_t>(role));
}

/// Counts the faults that the schedules actually injected, which may be fewer than they planned.
struct Coverage {
  using Cell = std::tuple<Mode, Phase, Injection, Role>;

  void count(std::string_view event, bool happened = true) { events[event] += happened ? 1 : 0; }
  void count(const Outcome& outcome) {
    const Fault::Kind kind = outcome.fault ? outcome.fault->kind : Fault::Kind::usage;
    count("in doubt", kind == Fault::Kind::in_doubt);
    count("evicted", kind == Fault::Kind::dropped);
    count("stalled", kind == Fault::Kind::stalled);
    count("checksums differed", kind == Fault::Kind::checksum);
    count("refused for want of a full update", kind == Fault::Kind::plan);
    count("failed after the commit", outcome.fault && outcome.reached == Phase::resume);
    count("admitted an engine", !outcome.stats.joined.empty());
  }

  std::set<Cell> injections;
  std::map<std::string_view, int> events;
};

}  // namespace weightcast::commit::simulation
