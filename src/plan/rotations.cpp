#include "plan/rotations.hpp"

#include <algorithm>
#include <numeric>

namespace weightcast::plan {
namespace {

/// Enough for full nodes of 8 between two that have 3 and 5. Each rotation in use is one more route
/// to keep, and one more checksum.
constexpr Index kMostRotations = 120;

}  // namespace

Rotations::Rotations(const Route& route, const std::vector<int>& nodes) {
  if (route.kind != Route::Kind::relay) {
    return;
  }
  const std::vector<int>& chain = route.receivers;
  // Only a chain's first node can have one of its sources, and then no bucket enters that node.
  const bool starts_at_home = std::ranges::any_of(
      route.sources, [&](int source) { return nodes[source] == nodes[chain.front()]; });
  for (auto first = chain.begin(); first != chain.end();) {
    const auto end =
        std::find_if(first, chain.end(), [&](int rank) { return nodes[rank] != nodes[*first]; });
    const Cycle cycle{static_cast<Index>(first - chain.begin()), static_cast<Index>(end - first)};
    const bool is_entered = cycle.first > 0 || !starts_at_home;
    if (is_entered && cycle.size > 1 && std::lcm(count_, cycle.size) <= kMostRotations) {
      cycles_.push_back(cycle);
      count_ = std::lcm(count_, cycle.size);
      widest_ = std::max(widest_, cycle.size);
    }
    first = end;
  }
}

Route Rotations::rotate(const Route& route, Index rotation) const {
  Route rotated = route;
  std::vector<std::size_t> positions(route.receivers.size());
  std::iota(positions.begin(), positions.end(), 0);
  for (const auto [first, size] : cycles_) {
    for (Index step = 0; step < size; ++step) {
      const Index before = first + ((rotation + step) % size);
      rotated.receivers[first + step] = route.receivers[before];
      positions[before] = first + step;
    }
  }
  for (Route::Reader& reader : rotated.readers) {
    if (reader.position) {
      reader.position = positions[*reader.position];
    }
  }
  // Readers stay sorted by position, because the statistics count every reader but the last as
  // passing the bucket on.
  std::ranges::stable_sort(rotated.readers, {}, &Route::Reader::position);
  return rotated;
}

}  // namespace weightcast::plan
