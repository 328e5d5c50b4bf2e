#include "commit/team.hpp"

#include <set>

#include "base/text.hpp"

namespace weightcast::commit {

std::vector<int> Team::ranks() const {
  std::vector<int> all;
  all.reserve(mates.size());
  for (const auto& [rank, mate] : mates) {
    all.push_back(rank);
  }
  return all;
}

std::vector<int> Team::ranks_of(int engine) const {
  std::vector<int> own = ranks();
  std::erase_if(own, [&](int rank) { return mates.at(rank).engine != engine; });
  return own;
}

int Team::count_engines() const {
  std::set<int> engines;
  for (const auto& [rank, mate] : mates) {
    if (mate.engine) {
      engines.insert(*mate.engine);
    }
  }
  return static_cast<int>(engines.size());
}

std::string Team::name(int rank) const {
  return has(rank) ? text("rank ", rank, " on ", mates.at(rank).host) : text("rank ", rank);
}

}  // namespace weightcast::commit
