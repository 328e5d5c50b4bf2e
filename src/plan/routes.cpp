// Keeps bytes off the links: a load enters only the nodes that do not hold it, and each just once.
#include <algorithm>
#include <iterator>
#include <map>

#include "plan/stages.hpp"

namespace weightcast::plan {

std::vector<Route> find_routes(const std::vector<int>& holders, const std::vector<int>& wanters,
                               const std::vector<int>& nodes, Schedule schedule) {
  if (schedule == Schedule::broadcast && !std::ranges::includes(holders, wanters)) {
    return {{Route::Kind::broadcast, holders, wanters}};
  }

  std::vector<Route> routes;
  std::map<int, Route> within;  // each node that holds it feeds its own ranks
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
    std::vector<int>& neighbours = within.begin()->second.receivers;
    across.receivers.insert(across.receivers.begin(), neighbours.begin(), neighbours.end());
    neighbours.clear();
  }
  for (auto& [node, route] : within) {
    routes.push_back(std::move(route));
  }
  routes.push_back(std::move(across));
  std::erase_if(routes, [](const Route& route) { return route.receivers.empty(); });
  return routes;
}

}  // namespace weightcast::plan
