#include <algorithm>
#include <condition_variable>
#include <deque>
#include <mutex>
#include <set>
#include <thread>
#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "base/failure.hpp"
#include "base/log.hpp"
#include "base/text.hpp"
#include "control/c10d_call.hpp"
#include "transport/carrier.hpp"
#include "transport/common.hpp"

namespace weightcast::transport {
namespace {

using Kind = Transfer::Kind;

/// Buffers travel in segments, so that a relay forwards one while the next arrives.
constexpr std::size_t kSegmentBytes = std::size_t{256} << 10U;
/// Deadlines are the caller's, and a wait that times out closes all of Gloo's sockets.
constexpr std::chrono::days kLongestWait{24};

struct Segment {
  Transfer transfer;
  int world_rank;         ///< of the peer
  std::size_t needs = 0;  ///< receives that must have finished before it is sent
  c10::intrusive_ptr<c10d::Work> work = {};

  [[nodiscard]] std::string describe(const std::exception& error) const {
    return text(transfer.kind == Kind::send ? "sending to" : "receiving from", " rank ", world_rank,
                " failed: ", control::reason_for(error));
  }
};

/// Waits for segments in turn, on a thread of its own: Gloo shows only a waiter that one is done.
class Waiter {
 public:
  explicit Waiter(Carrier::Wake wake)
      : wake_(std::move(wake)), thread_([this](const std::stop_token& stop) { run(stop); }) {}
  Waiter(const Waiter&) = delete;
  Waiter& operator=(const Waiter&) = delete;

  ~Waiter() {
    thread_.request_stop();
    const std::scoped_lock lock(mutex_);
    try {
      if (!segments_.empty()) {
        segments_.front().work->abort();  // unlike Gloo's own abort, this releases the waiter
      }
    } catch (const std::exception& error) {
      log::debug(control::reason_for(error));  // the backend's abort will have to do
    }
  }

  void add(Segment segment) {
    const std::scoped_lock lock(mutex_);
    segments_.push_back(std::move(segment));
    added_.notify_one();
  }

  /// How many segments have finished so far. Throws if one has failed.
  [[nodiscard]] std::size_t finished() {
    const std::scoped_lock lock(mutex_);
    if (failure_) {
      throw Failure(*failure_);
    }
    return finished_;
  }

  /// How many segments must finish before none is left that touches `bytes`.
  [[nodiscard]] std::size_t clears(std::span<const std::byte> bytes) {
    const std::scoped_lock lock(mutex_);
    std::size_t count = segments_.size();
    while (count > 0 && !overlap(segments_[count - 1].transfer.bytes, bytes)) {
      --count;
    }
    return finished_ + count;
  }

 private:
  void run(const std::stop_token& stop) {
    std::unique_lock lock(mutex_);
    while (added_.wait(lock, stop, [&] { return !segments_.empty() && !failure_; }) &&
           !stop.stop_requested()) {
      const Segment& segment = segments_.front();
      lock.unlock();
      std::optional<std::string> failure = wait_for(segment);
      lock.lock();
      if (failure) {
        failure_ = std::move(failure);
      } else {
        segments_.pop_front();
        ++finished_;
      }
      wake_();
    }
  }

  static std::optional<std::string> wait_for(const Segment& segment) {
    try {
      if (segment.work->wait(kLongestWait)) {
        return std::nullopt;
      }
      return segment.describe(Failure("it was aborted"));
    } catch (const std::exception& error) {
      return segment.describe(error);
    }
  }

  Carrier::Wake wake_;
  std::mutex mutex_;
  std::condition_variable_any added_;
  std::deque<Segment> segments_;
  std::size_t finished_ = 0;
  std::optional<std::string> failure_;
  std::jthread thread_;
};

/// Receives start as soon as they are posted, and sends as soon as their bytes are here.
class DirectCarrier final : public Carrier {
 public:
  DirectCarrier(c10d::Backend& backend, const Wake& wake, std::vector<int> world_ranks)
      : backend_(backend), world_ranks_(std::move(world_ranks)), receiving_(wake), sending_(wake) {}

  void post(Round round) override {
    // Two ranks match all their segments by order, so both must put the broadcasts in one place.
    std::ranges::stable_partition(round,
                                  [](const Transfer& it) { return it.kind != Kind::broadcast; });
    for (const auto& [kind, peer, bytes] : round) {
      if (kind == Kind::broadcast) {
        add_broadcast(peer, bytes);
      } else {
        add({kind, peer, bytes});
      }
    }
    round_ends_.push_back(posted_);
  }

  std::size_t advance() override {
    const Count finished{receiving_.finished(), sending_.finished()};
    start_sends(finished.receives);
    std::size_t completed = 0;
    for (; !round_ends_.empty() && round_ends_.front().within(finished); ++completed) {
      round_ends_.pop_front();
    }
    return completed;
  }

 private:
  struct Count {
    std::size_t receives = 0;
    std::size_t sends = 0;

    [[nodiscard]] bool within(const Count& other) const {
      return receives <= other.receives && sends <= other.sends;
    }
  };

  /// A chain from the root. Nothing could release Gloo's own broadcast from a frozen peer.
  void add_broadcast(int root, std::span<std::byte> bytes) {
    const int rank = backend_.getRank();
    const int size = backend_.getSize();
    const Transfer broadcast{Kind::broadcast, root, bytes};
    for (const Transfer& hop :
         link_of_chain(broadcast, (rank + size - 1) % size, rank, (rank + 1) % size)) {
      add(hop);
    }
  }

  void add(const Transfer& transfer) {
    for (std::span<std::byte> rest = transfer.bytes; !rest.empty();) {
      const std::span<std::byte> bytes = rest.first(std::min(rest.size(), kSegmentBytes));
      rest = rest.subspan(bytes.size());
      Segment segment{{transfer.kind, transfer.peer, bytes},
                      world_ranks_.empty() ? transfer.peer : world_ranks_.at(transfer.peer)};
      if (transfer.kind == Kind::send) {
        segment.needs = receiving_.clears(bytes);
        sends_.push_back(std::move(segment));
        ++posted_.sends;
      } else {
        start(segment);
        receiving_.add(std::move(segment));
        ++posted_.receives;
      }
    }
  }

  /// A send that must wait holds up only those to the same peer.
  void start_sends(std::size_t received) {
    std::set<int> held_up;
    for (Segment& segment : sends_) {
      if (segment.work) {
        continue;
      }
      if (segment.needs > received || held_up.contains(segment.transfer.peer)) {
        held_up.insert(segment.transfer.peer);
      } else {
        start(segment);
      }
    }
    for (; !sends_.empty() && sends_.front().work; sends_.pop_front()) {
      sending_.add(std::move(sends_.front()));
    }
  }

  void start(Segment& segment) {
    const auto& [kind, peer, bytes] = segment.transfer;
    std::vector tensors{at::from_blob(bytes.data(), {std::ssize(bytes)}, at::kByte)};
    try {
      segment.work = kind == Kind::send ? backend_.send(tensors, peer, /*tag=*/0)
                                        : backend_.recv(tensors, peer, /*tag=*/0);
    } catch (const std::exception& error) {
      throw Failure(segment.describe(error));
    }
  }

  c10d::Backend& backend_;
  std::vector<int> world_ranks_;
  Count posted_;
  std::deque<Count> round_ends_;
  std::deque<Segment> sends_;  ///< from the first that has not started
  Waiter receiving_;
  Waiter sending_;
};

}  // namespace

std::unique_ptr<Carrier> direct_carrier(c10d::Backend& backend, const Carrier::Wake& wake,
                                        std::vector<int> world_ranks) {
  return std::make_unique<DirectCarrier>(backend, wake, std::move(world_ranks));
}

}  // namespace weightcast::transport
