#include "commit/call_matcher.hpp"

#include <algorithm>
#include <utility>

namespace weightcast::commit {

CallMatcher::Decision CallMatcher::decide(int rank, const Request& own, const Request& announced,
                                          const Outcome* end) {
  const auto earlier = std::ranges::find(unmatched_, announced);
  // When updates alternate with checks, an announced check could be one that this rank has already
  // given up, or a later one. The update's version shows which of the two it is.
  const bool is_passed = end == nullptr && overtaken_ == own && own.kind == CallKind::update &&
                         announced.kind != CallKind::update;
  if (earlier != unmatched_.end() && !is_passed && (end != nullptr || own != announced)) {
    unmatched_.erase(unmatched_.begin(), earlier + 1);
    return Decision::skip;
  }
  if (own == announced && end == nullptr) {
    *this = {};
    return Decision::join;
  }
  if (own == announced) {
    // The attempt has ended. Either this rank is late for it, or it skipped that call and is now
    // making an equal one. It assumes that it is late, unless it has just missed the same call.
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
