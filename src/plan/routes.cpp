// Routes buckets so that each enters only the nodes that lack its contents, and each of those once.
#include <algorithm>
#include <map>
#include <utility>

#include "plan/stages.hpp"

namespace weightcast::plan {
namespace {

std::vector<Route> find_chains(const std::vector<int>& holders, const std::vector<int>& wanters,
                               const std::vector<int>& nodes, Schedule schedule) {
  if (schedule == Schedule::broadcast && !std::ranges::includes(holders, wanters)) {
    return {{Route::Kind::broadcast, holders, wanters}};
  }

  std::vector<Route> routes;
  std::map<int, Route> within;  // a node that holds the data sends it to its own ranks
  for (const int holder : holders) {
    within.try_emplace(nodes[holder], Route{Route::Kind::relay, {}, {}})
        .first->second.sources.push_back(holder);
  }
  Route across{Route::Kind::relay, holders, {}};
  for (const int wanter : wanters) {
    if (std::ranges::binary_search(holders, wanter)) {
      routes.push_back({Route::Kind::local, {wanter}, {wanter}});
    } else {
      const auto home = within.find(nodes[wanter]);
      (home == within.end() ? across : home->second).receivers.push_back(wanter);
    }
  }
  std::ranges::stable_sort(across.receivers, {}, [&](int rank) { return nodes[rank]; });

  if (within.size() == 1) {
    // The same ranks would feed both chains, so make them one, and send once.
    std::vector<int>& local_peers = within.begin()->second.receivers;
    across.receivers.insert(across.receivers.begin(), local_peers.begin(), local_peers.end());
    local_peers.clear();
  }
  for (auto& [node, route] : within) {
    routes.push_back(std::move(route));
  }
  routes.push_back(std::move(across));
  std::erase_if(routes, [](const Route& route) { return route.receivers.empty(); });
  return routes;
}

/// Keeps one receiver in each group of local peers, and none in the sources' own group. The group's
/// other ranks become readers of that rank's ring.
void share_rings(const Sharing& sharing, Route& route) {
  std::map<int, std::optional<std::size_t>> stops;
  const int home = sharing.first(route.sources.front());
  const auto is_home = [&](int rank) { return sharing.first(rank) == home; };
  if (route.kind == Route::Kind::relay && std::ranges::all_of(route.sources, is_home)) {
    stops[home] = std::nullopt;
  }
  for (const int rank : std::exchange(route.receivers, {})) {
    const auto [stop, is_new] = stops.try_emplace(sharing.first(rank), route.receivers.size());
    if (is_new) {
      route.receivers.push_back(sharing.uses_transport(rank) ? rank : sharing.first(rank));
    }
    if (!stop->second || route.receivers[*stop->second] != rank) {
      route.readers.push_back({rank, stop->second});
    }
  }
  if (route.receivers.empty()) {
    route.kind = Route::Kind::local;
  }
}

}  // namespace

std::vector<Route> find_routes(const std::vector<int>& holders, const std::vector<int>& wanters,
                               const Roster& roster, Schedule schedule) {
  const Sharing& sharing = roster.sharing();
  // A holder must never be a receiver on a chain, so it serves its local peers by a local route.
  std::map<int, Route> fed;
  std::vector<int> others;
  for (const int wanter : wanters) {
    const int first = sharing.first(wanter);
    if (!sharing.uses_transport(wanter) && std::ranges::binary_search(holders, first)) {
      fed.try_emplace(first, Route{Route::Kind::local, {first}, {}})
          .first->second.readers.push_back({wanter, std::nullopt});
    } else {
      others.push_back(wanter);
    }
  }
  std::vector<Route> routes = find_chains(holders, others, roster.nodes(), schedule);
  for (Route& route : routes) {
    share_rings(sharing, route);
  }
  for (auto& [first, route] : fed) {
    routes.push_back(std::move(route));
  }
  return routes;
}

}  // namespace weightcast::plan
