// The real channel and transport, with a host name of the test's choosing and a tap on each.
#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <string>

#include "base/build_id.hpp"
#include "control/channel.hpp"
#include "weightcast/world.hpp"

namespace weightcast::test {

/// A predicate that a test may replace while the progress thread uses it. At first it is false.
class Filter {
 public:
  using Predicate = std::function<bool(const Bytes&)>;

  Filter& operator=(Predicate predicate) {
    const std::scoped_lock lock(mutex_);
    predicate_ = std::make_shared<Predicate>(std::move(predicate));
    return *this;
  }
  bool operator()(const Bytes& bytes) const {
    std::unique_lock lock(mutex_);
    const std::shared_ptr<Predicate> predicate = predicate_;
    lock.unlock();
    return predicate && *predicate && (*predicate)(bytes);
  }

 private:
  mutable std::mutex mutex_;
  std::shared_ptr<Predicate> predicate_;
};

/// It does not see the single bytes of a handshake.
struct Tap {
  std::string host = "host";
  /// Incoming control messages for which this is true are lost.
  Filter loses;
  /// Sees outgoing control messages, since the coordinator gets its own orders from no channel.
  Filter sees_sent;
  /// Makes this rank pass for another build.
  std::optional<BuildId> build;
  /// Makes the host transport fail to connect.
  bool breaks_connection = false;
  /// Gets the bytes of each transfer that came in over the host transport, as its round completes.
  /// A relay may have passed them on by then. Set it between updates.
  std::function<void(std::span<std::byte>)> damages;
  /// Likewise for each send, just before it is posted.
  std::function<void(std::span<std::byte>)> damages_sent;

  std::atomic<std::size_t> control_bytes = 0;  ///< sent
  // These two see only the MPI transport.
  std::atomic<std::size_t> transfers = 0;
  std::atomic<std::size_t> largest_transfer = 0;
  std::atomic<std::size_t> unchanging_sends = 0;  ///< those with `stays_unchanged`
};

/// All ranks make one together.
[[nodiscard]] World tapped_world(std::shared_ptr<Tap> tap);
[[nodiscard]] std::unique_ptr<control::Channel> fresh_channel();

}  // namespace weightcast::test
