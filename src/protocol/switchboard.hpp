// Passes the lengths of patches from their sources to the ranks on their way.
#pragma once

#include <algorithm>
#include <map>
#include <vector>

#include "protocol/vote.hpp"

namespace weightcast::protocol {

class Switchboard {
 public:
  Switchboard() = default;

  /// From the answers to `prepare`. It stays empty unless all ranks have one base.
  explicit Switchboard(const Answers& answers) {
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
    if (const auto ways = awaited_.find(rank); ways != awaited_.end()) {
      for (const Way way : ways->second) {
        if (const auto found = lengths_.find(way); found != lengths_.end()) {
          wanted.insert(*found);
        }
      }
    }
    return wanted;
  }

 private:
  Lengths lengths_;
  std::map<int, std::vector<Way>> awaited_;
};

}  // namespace weightcast::protocol
