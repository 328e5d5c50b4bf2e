// Joins the caller's stream and the transport's, for one transfer, through the ring's fences.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "runtime/progress_thread.hpp"

namespace weightcast::runtime {

/// Rounds are numbered as in the rank's schedule. If the ring has no fences, nothing is marked.
class Fences {
 public:
  Fences(const Ring& ring, ProgressThread& progress)
      : ring_(ring), progress_(progress), marks_(ring.round_fences.size()) {}

  [[nodiscard]] bool are_used() const { return !marks_.empty(); }
  /// How many rounds may have been posted and not have completed.
  [[nodiscard]] std::size_t rounds_at_once() const { return marks_.size(); }

  /// Call after enqueuing a kernel that uses the slot.
  void mark_slot(plan::Index slot) const {
    if (are_used()) {
      of_slot(slot)->signal();
    }
  }
  [[nodiscard]] transport::Fence* of_slot(plan::Index slot) const {
    return are_used() ? ring_.slot_fences[slot].get() : nullptr;
  }

  /// Call for each round that is about to be posted.
  void mark_round(std::size_t round, transport::Round& transfers) {
    if (are_used()) {
      marks_[round % marks_.size()] = {of_round(round).rounds(), ++posted_};
      for (transport::Transfer& transfer : transfers) {
        transfer.signals = &of_round(round);
      }
    }
  }
  /// Whether a marked round is on the transport's stream. One that moves no bytes never is.
  [[nodiscard]] bool is_launched(std::size_t round) const {
    return of_round(round).rounds() > marks_[round % marks_.size()].earlier_uses;
  }
  /// Makes the current stream wait for a round that is launched.
  void wait_for(std::size_t round) {
    progress_.note_stream_wait(marks_[round % marks_.size()].posted);
    of_round(round).wait();
  }

 private:
  struct Mark {
    std::uint64_t earlier_uses = 0;  ///< of the round's fence
    std::size_t posted = 0;  ///< how many rounds the transport has been given, with this one
  };

  [[nodiscard]] transport::Fence& of_round(std::size_t round) const {
    return *ring_.round_fences[round % marks_.size()];
  }

  const Ring& ring_;
  ProgressThread& progress_;
  std::vector<Mark> marks_;
  std::size_t posted_ = 0;
};

}  // namespace weightcast::runtime
