#pragma once

#include <algorithm>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <tuple>
#include <vector>

#include "base/codec.hpp"
#include "weightcast/options.hpp"

namespace weightcast::commit {

/// Random, and new whenever a trainer starts.
using JobId = std::uint64_t;
/// Counts a job's changes of membership, from 0.
using Epoch = std::uint64_t;

/// As in the plan: trainer ranks that hold some pieces alike.
using ReplicaSet = std::uint64_t;

/// What never changes in a job.
struct Rules {
  JobId job = 0;
  int coordinator = 0;
  Seconds timeout{};
  Mode mode = Mode::in_place;
  std::optional<int> min_engines = std::nullopt;

  [[nodiscard]] Seconds heartbeat_interval() const { return std::min(timeout / 8, Seconds(1)); }
};

struct Mate {
  std::string host;
  bool is_trainer = false;
  /// The lowest rank of its engine, if it is in one.
  std::optional<int> engine = std::nullopt;
  std::optional<int> engine_number = std::nullopt;  ///< the user's
};

/// The members of one epoch. A rank is never given out twice in a job, so the numbers have gaps.
struct Team {
  Epoch epoch = 0;
  std::map<int, Mate> mates = {};
  std::vector<ReplicaSet> pinned = {};  ///< their ranks have differed, so only the lowest sends

  [[nodiscard]] bool has(int rank) const { return mates.contains(rank); }
  [[nodiscard]] bool trains(int rank) const { return has(rank) && mates.at(rank).is_trainer; }
  [[nodiscard]] std::vector<int> ranks() const;
  [[nodiscard]] std::vector<int> ranks_of(int engine) const;
  [[nodiscard]] int count_engines() const;
  /// "rank 3 on host7".
  [[nodiscard]] std::string name(int rank) const;
};

auto fields(Is<Mate> auto& it) {
  return std::tie(it.host, it.is_trainer, it.engine, it.engine_number);
}
auto fields(Is<Team> auto& it) { return std::tie(it.epoch, it.mates, it.pinned); }

}  // namespace weightcast::commit
