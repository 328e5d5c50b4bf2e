// Passes the lengths of patches from their sources to the ranks on their way.
#pragma once

#include <algorithm>
#include <map>
#include <vector>

#include "commit/vote.hpp"

namespace weightcast::commit {

class DeltaSizeTable {
 public:
  DeltaSizeTable() = default;

  /// From the answers to `prepare`. It stays empty unless all ranks have one base.
  explicit DeltaSizeTable(const Answers& answers) {
    const auto has_the_base = [&](const auto& it) {
      return it.second.delta.base && it.second.delta.base == answers.begin()->second.delta.base;
    };
    if (std::ranges::all_of(answers, has_the_base)) {
      for (const auto& [rank, answer] : answers) {
        lengths_.insert(answer.delta.packed.begin(), answer.delta.packed.end());
        awaited_[rank] = answer.delta.awaited;
      }
    }
  }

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
