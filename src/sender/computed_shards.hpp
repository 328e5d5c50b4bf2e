// Decides which results of `Shard::compute` a rank keeps.
#pragma once

#include <cstdint>
#include <set>
#include <unordered_map>
#include <utility>
#include <vector>

#include "binding/binding.hpp"

namespace weightcast::sender {

/// Keeps each result until its last expected read. When there is no room, it drops the result that
/// is needed furthest in the future. Among results with no expected read, it drops the oldest.
class ComputedShards {
 public:
  /// Besides the newest result, there is room for `count` of any size, or for more that fit in
  /// `bytes`.
  struct Room {
    std::size_t count = 1;
    std::int64_t bytes = 0;
  };

  /// Replaces all that is kept and expected. `reads` has the entries in the order of their reads.
  void expect(const std::vector<plan::Index>& reads, Room room);
  /// Notes that one expected read of the entry is over.
  void finish_read(plan::Index entry);

  [[nodiscard]] const Binding* find(plan::Index entry) const;
  /// Comes before each new result is made.
  void make_room();
  void keep(plan::Index entry, Binding binding, std::int64_t bytes);

 private:
  struct Result {
    Binding binding;
    std::int64_t bytes;
    std::size_t next_read;
  };

  void drop(plan::Index entry);

  Room room_;
  std::unordered_map<plan::Index, std::vector<std::size_t>> reads_;  // of each, the next one last
  std::unordered_map<plan::Index, Result> results_;
  std::set<std::pair<std::size_t, plan::Index>> by_next_read_;
  std::int64_t bytes_ = 0;
  std::size_t never_ = SIZE_MAX;  // counts down, so that older results sort later
};

}  // namespace weightcast::sender
