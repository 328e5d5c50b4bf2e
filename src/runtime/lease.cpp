#include "runtime/lease.hpp"

#include "base/log.hpp"

namespace weightcast::runtime {

bool LeaseMonitor::check(std::unique_lock<std::mutex>& lock, const commit::Participant& participant,
                         const std::optional<control::Contact>& contact) {
  const std::shared_ptr<const Lease> lease = lease_;
  if (!lease) {
    return false;
  }
  // NOLINTNEXTLINE(performance-unnecessary-copy-initialization): it is read after the unlock.
  if (const std::optional<Fault> eviction = participant.eviction();
      eviction && !std::exchange(is_evicted_, true)) {
    lock.unlock();
    lease->on_eviction(eviction->message);
    return false;
  }
  if (!contact || !lease->duration || is_evicted_ || participant.is_orphaned()) {
    return false;
  }
  const auto is_silent = [&](Clock::time_point last) {
    return Clock::now() - last >= lease->duration;
  };
  const bool is_isolated =
      is_silent(contact->heard) && (is_isolated_ || is_silent(contact->seen_stopped));
  if (is_isolated == is_isolated_) {
    return false;
  }
  lock.unlock();
  log::warn(is_isolated ? "trainer rank 0 is silent, and may have dropped this rank, whose gate "
                          "is therefore closed until rank 0 answers"
                        : "trainer rank 0 answers again");
  lease->on_isolation(is_isolated);
  lock.lock();
  is_isolated_ = is_isolated;
  return true;
}

}  // namespace weightcast::runtime
