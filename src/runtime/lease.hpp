// An engine's rank must stop serving when trainer rank 0 has dropped it, or may have.
#pragma once

#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <utility>

#include "commit/participant.hpp"
#include "control/channel.hpp"

namespace weightcast::runtime {

/// Both hooks run on the progress thread, also between calls into the library.
struct Lease {
  /// The rank is isolated once it has had no `control::Contact` for this long, and until rank 0
  /// answers. The duration is empty for a rank that cannot be dropped without being told.
  std::optional<Seconds> duration = std::nullopt;
  std::function<void(bool is_isolated)> on_isolation;
  std::function<void(const std::string& reason)> on_eviction;
};

/// Decides when to run a lease's hooks. The progress thread's mutex is held for every call.
class LeaseMonitor {
 public:
  void hold(Lease lease) { lease_ = std::make_shared<Lease>(std::move(lease)); }
  [[nodiscard]] bool can_expire() const { return lease_ && lease_->duration; }

  /// Runs any hook that is due, and releases `lock` to do so. Returns true, with the lock held
  /// again, if the rank has become isolated or has ceased to be.
  [[nodiscard]] bool check(std::unique_lock<std::mutex>& lock,
                           const commit::Participant& participant,
                           const std::optional<control::Contact>& contact);
  /// Resuming has opened the gate, so a lease that has expired must close it again.
  void note_resumed() { is_isolated_ = false; }

  /// Whether the rank's isolation has changed since `acknowledge_change`.
  [[nodiscard]] bool has_changed() const { return is_isolated_ != was_isolated_; }
  void acknowledge_change() { was_isolated_ = is_isolated_; }

 private:
  std::shared_ptr<const Lease> lease_;  // `hold` may replace it while a hook runs
  bool is_evicted_ = false;
  bool is_isolated_ = false;
  bool was_isolated_ = false;
};

}  // namespace weightcast::runtime
