// Passes the lengths of patches from their sources to the ranks on their routes.
#pragma once

#include <map>
#include <set>
#include <vector>

#include "commit/vote.hpp"

namespace weightcast::commit {

class DeltaSizeTable {
 public:
  DeltaSizeTable() = default;

  /// Collects the lengths from every rank's `Prepared`. The table stays empty unless all ranks have
  /// the same base.
  explicit DeltaSizeTable(const Answers& answers) {
    std::set<std::optional<Attempt>> bases;
    for_each_reply<Prepared>(answers, [&](int rank, const Prepared& prepared) {
      bases.insert(prepared.delta.base);
      if (prepared.delta.base) {
        lengths_.insert(prepared.delta.packed.begin(), prepared.delta.packed.end());
        awaited_[rank] = prepared.delta.awaited;
      }
    });
    if (bases.size() > 1) {
      *this = {};
    }
  }

  [[nodiscard]] bool empty() const { return lengths_.empty(); }

  [[nodiscard]] Lengths lengths_for(int rank) const {
    Lengths wanted;
    if (const auto keys = awaited_.find(rank); keys != awaited_.end()) {
      for (const RouteKey key : keys->second) {
        if (const auto found = lengths_.find(key); found != lengths_.end()) {
          wanted.insert(*found);
        }
      }
    }
    return wanted;
  }

 private:
  Lengths lengths_;
  std::map<int, std::vector<RouteKey>> awaited_;
};

}  // namespace weightcast::commit
