#include "commit/call_matcher.hpp"

#include <algorithm>
#include <utility>

namespace weightcast::commit {

CallMatcher::Decision CallMatcher::decide(int rank, const Request& own, const Request& announced,
                                          const Outcome* end) {
  const auto earlier = std::ranges::find(unmatched_, announced);
  if (earlier != unmatched_.end() && (end != nullptr || own != announced)) {
    unmatched_.erase(unmatched_.begin(), earlier + 1);
    return Decision::skip;
  }
  if (own == announced && end == nullptr) {
    *this = {};
    return Decision::join;
  }
  if (own == announced) {
    // This rank is late, or else it skipped the call and is now retrying. It assumes the first
    // once.
    const bool was_missed = std::ranges::count(end->silent, rank) > 0;
    return was_missed && std::exchange(last_missed_, own) == own ? Decision::skip : Decision::join;
  }
  // An attempt that failed without waiting for this rank ends this call too, whatever it asks for.
  if (end != nullptr) {
    return std::ranges::count(end->silent, rank) > 0 ? Decision::skip : Decision::join;
  }
  if (std::exchange(overtaken_, announced) == own) {
    overtaken_.reset();
    return Decision::give_up;
  }
  remember(own);
  return Decision::join;
}

bool CallMatcher::note_abandoned(const Request& own) {
  remember(own);
  return std::exchange(last_missed_, own) != own;
}

void CallMatcher::remember(const Request& own) {
  constexpr std::size_t kMost = 16;
  unmatched_.push_back(own);
  if (unmatched_.size() > kMost) {
    unmatched_.pop_front();
  }
}

}  // namespace weightcast::commit
