// Helpers for the tests that put one simulated cluster through one scenario.
#pragma once

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "commit/simulation/cluster.hpp"

namespace weightcast::commit::simulation {

/// Runs `event` once, when the rank starts its order for `phase`.
inline void when(Rank& rank, Phase phase, const std::function<void(Rank&)>& event) {
  rank.on_order = [&rank, phase, event, done = false](const Order& order, Answer&) mutable {
    if (order.phase() == phase && !done) {
      done = true;
      event(rank);
    }
  };
}

/// The last task of that type that the rank has been given.
template <typename Wanted>
Wanted last_task(const Rank& rank) {
  const auto is_wanted = [](const Order& it) { return std::holds_alternative<Wanted>(it.task); };
  const auto found = std::find_if(rank.orders.rbegin(), rank.orders.rend(), is_wanted);
  require(found != rank.orders.rend(), "rank ", rank.id(), " has had no such order");
  return std::get<Wanted>(found->task);
}

inline void die_unnoticed(Rank& rank) { rank.crash(/*is_reported=*/false); }

/// The error of the rank's latest outcome, or an empty string if that was a success.
inline std::string error_of(const Rank& rank) {
  return rank.outcomes.empty() ? "no outcome"
                               : rank.outcomes.back().fault.value_or(Fault()).message;
}

/// The errors of the ranks that are running.
inline std::vector<std::string> errors(const Cluster& cluster) {
  std::vector<std::string> messages;
  for (const Rank& rank : cluster.ranks) {
    if (rank.is_running()) {
      messages.push_back(error_of(rank));
    }
  }
  return messages;
}

inline std::optional<Fault::Kind> kind_of(const Outcome& outcome) {
  return outcome.fault ? std::optional(outcome.fault->kind) : std::nullopt;
}

inline constexpr Version kClosed = -1;

/// What each rank after the trainer's serves.
inline std::vector<Version> served(const Cluster& cluster) {
  std::vector<Version> versions;
  for (const Rank& rank : cluster.ranks) {
    if (!rank.is_trainer()) {
      versions.push_back(rank.serves().value_or(kClosed));
    }
  }
  return versions;
}

}  // namespace weightcast::commit::simulation
