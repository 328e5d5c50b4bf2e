// Splits an update into waves, which bound the memory of restored (open) parameters while keeping
// many sources busy.
#include <algorithm>
#include <map>
#include <numeric>

#include "plan/stages.hpp"

namespace weightcast::plan {
namespace {

/// Parameters that need memory to open and share tensors, such as one `w13` on every rank. They go
/// in one wave if they fit, so that a piece is sent once for all of them.
struct Unit {
  std::vector<Index> parameters;
  Index source = 0;  ///< a group that holds its first piece
  std::int64_t bytes = 0;
  std::int64_t turn = 0;  ///< the bytes of that source's earlier units
};

class DisjointSets {
 public:
  explicit DisjointSets(std::size_t size) : parents_(size) {
    std::iota(parents_.begin(), parents_.end(), Index{0});
  }
  Index find(Index item) {
    while (parents_[item] != item) {
      item = parents_[item] = parents_[parents_[item]];
    }
    return item;
  }
  void join(Index one, Index other) { parents_[find(one)] = find(other); }

 private:
  std::vector<Index> parents_;
};

/// The units, interleaved by source, so that pipeline stages send in parallel.
std::vector<Unit> find_units(const Roster& roster, const Plan& plan) {
  // Parameters and tensors share one union-find structure.
  const auto first_tensor = static_cast<Index>(roster.parameters().size());
  DisjointSets sets(first_tensor + roster.tensors().size());
  const auto for_each_opening = [&](const auto& action) {
    for (const Piece& piece : plan.pieces) {
      for (const ShardRef& want : plan.wants(piece)) {
        if (plan.parameter_bytes[want.parameter] > 0) {
          action(piece, want.parameter);
        }
      }
    }
  };
  for_each_opening([&](const Piece& piece, Index parameter) {
    sets.join(parameter, first_tensor + piece.tensor);
  });

  std::vector<Unit> units;
  std::map<Index, std::size_t> unit_of_set;
  std::vector<bool> placed(first_tensor);
  for_each_opening([&](const Piece& piece, Index parameter) {
    if (placed[parameter]) {
      return;
    }
    placed[parameter] = true;
    const auto [found, added] = unit_of_set.try_emplace(sets.find(parameter), units.size());
    if (added) {
      units.push_back({.parameters = {}, .source = plan.offers(piece).front().group});
    }
    units[found->second].parameters.push_back(parameter);
    units[found->second].bytes += plan.parameter_bytes[parameter];
  });

  std::vector<std::int64_t> queued(roster.groups().size());
  for (Unit& unit : units) {
    unit.turn = queued[unit.source];
    queued[unit.source] += unit.bytes;
  }
  std::ranges::stable_sort(units, {}, &Unit::turn);
  return units;
}

/// The wave that a group is filling.
struct Filling {
  Index wave = 1;
  std::int64_t bytes = 0;

  [[nodiscard]] Index wave_for(std::int64_t more, std::int64_t limit) const {
    return bytes > 0 && bytes + more > limit ? wave + 1 : wave;
  }
};

/// The wave of each parameter, or 0 for one that needs no memory.
std::vector<Index> assign_waves(const Roster& roster, std::int64_t limit, Plan& plan) {
  std::vector<Index> waves(roster.parameters().size());
  std::vector<Filling> fillings(roster.groups().size());
  for (const Unit& unit : find_units(roster, plan)) {
    std::map<Index, std::int64_t> bytes_by_group;
    for (const Index index : unit.parameters) {
      bytes_by_group[roster.parameters()[index].group] += plan.parameter_bytes[index];
    }
    Index common = 0;
    for (const auto& [group, bytes] : bytes_by_group) {
      common = std::max(common, fillings[group].wave_for(bytes, limit));
    }
    for (const Index index : unit.parameters) {
      const Roster::Parameter& parameter = roster.parameters()[index];
      const std::int64_t bytes = plan.parameter_bytes[index];
      Filling& filling = fillings[parameter.group];
      waves[index] = std::max(common, filling.wave_for(bytes, limit));
      filling = {waves[index], (waves[index] == filling.wave ? filling.bytes : 0) + bytes};
      plan.open_bytes[parameter.group] = std::max(plan.open_bytes[parameter.group], filling.bytes);
    }
  }
  return waves;
}

/// Puts a piece in the earliest wave that wants it. Wants of later waves, from a unit that did not
/// fit, move to a new piece at the end of the list, which is sent again.
void place_piece(Index index, const std::vector<Index>& waves, Plan& plan) {
  Piece& piece = plan.pieces[index];
  const auto wave_of = [&](const ShardRef& want) { return waves[want.parameter]; };
  piece.wave = 0;
  for (const ShardRef& want : plan.wants(piece)) {
    if (wave_of(want) != 0 && (piece.wave == 0 || wave_of(want) < piece.wave)) {
      piece.wave = wave_of(want);
    }
  }
  const auto is_now = [&](const ShardRef& want) { return wave_of(want) <= piece.wave; };
  if (!std::ranges::all_of(plan.wants(piece), is_now)) {
    plan.pieces.push_back(split_wants(piece, is_now, plan));
  }
}

}  // namespace

void form_waves(const Roster& roster, std::int64_t max_open_bytes, Plan& plan) {
  const std::vector<Index> waves = assign_waves(roster, max_open_bytes, plan);
  for (Index index = 0; index < plan.pieces.size(); ++index) {
    place_piece(index, waves, plan);
  }
}

}  // namespace weightcast::plan
