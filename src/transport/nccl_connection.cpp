// Any CUDA call can block for as long as an NCCL kernel spins: a thread that allocates, or launches
// a kernel for the first time, holds the context's lock until the GPU is idle. Only an abort ends a
// kernel whose peer is lost, so nothing on the way to the abort may call CUDA.
//
// A connection therefore has two threads. The progress thread launches rounds and polls events. The
// owner thread selects the GPU and makes the communicator before any kernel exists, and then sleeps
// until it is told to destroy or abort it.
#include "transport/nccl_connection.hpp"

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <deque>
#include <exception>
#include <mutex>
#include <optional>
#include <set>
#include <thread>
#include <utility>

#include "base/backoff.hpp"
#include "base/detachable_thread.hpp"
#include "base/failure.hpp"
#include "base/log.hpp"
#include "base/text.hpp"
#include "device/cuda_call.hpp"
#include "transport/common.hpp"

namespace weightcast::transport {
namespace {

/// A caller waits this long for a teardown, which then goes on in the background.
constexpr std::chrono::seconds kNcclTeardownLimit{4};
/// A round takes about this long, and the next one should be on the stream by then.
constexpr std::chrono::microseconds kLongestNapInRound{100};

class NcclFence final : public Fence {
 public:
  explicit NcclFence(int gpu) : gpu_(gpu), event_(gpu) {}

  void signal() override { event_.record(device::current_stream(gpu_)); }
  void wait() override { event_.block(device::current_stream(gpu_)); }
  [[nodiscard]] std::uint64_t rounds() const override { return rounds_; }

  void hold_back(cudaStream_t stream) { event_.block(stream); }
  void follow_round(cudaStream_t stream) {
    event_.record(stream);
    ++rounds_;
  }

 private:
  int gpu_;
  device::CudaEvent event_;
  std::atomic<std::uint64_t> rounds_ = 0;
};

/// The round's distinct fences of one kind.
std::set<NcclFence*> fences_of(const Round& round, Fence* Transfer::* kind) {
  std::set<NcclFence*> fences;
  for (const Transfer& transfer : round) {
    if (transfer.*kind != nullptr) {
      fences.insert(&dynamic_cast<NcclFence&>(*(transfer.*kind)));
    }
  }
  return fences;
}

/// What a connection shares with its threads. The mutex is never held in a CUDA or NCCL call.
struct NcclSharedState {
  std::mutex mutex;
  std::condition_variable for_progress;
  std::condition_variable for_owner;

  // Written by the connection.
  std::deque<Round> posted;
  bool is_closing = false;
  bool is_orderly = false;
  std::shared_ptr<void> lent;

  // Written by the threads.
  bool is_established = false;
  std::size_t completed = 0;
  std::exception_ptr failure;

  /// Runs `work`, and stores any exception for the next `poll`.
  void attempt(const auto& work) {
    try {
      work();
    } catch (const std::exception&) {
      const std::scoped_lock lock(mutex);
      failure = std::current_exception();
    }
  }
};

/// A round is one group. All go on one stream, which orders a send after the receive that feeds it.
class NcclProgress {
 public:
  NcclProgress(int gpu, NcclCommunicator& communicator, NcclSharedState& shared)
      : gpu_(gpu), communicator_(communicator), shared_(shared) {}

  /// Returns when the connection closes.
  void run() {
    const device::OnGpu on(gpu_);
    for (const Backoff backoff; !communicator_.ready("connecting"); backoff.pause()) {
      if (const std::scoped_lock lock(shared_.mutex); shared_.is_closing) {
        return;
      }
    }
    report([&] { shared_.is_established = true; });

    for (Backoff backoff(kLongestNapInRound); await_work();) {
      if (advance()) {
        backoff.reset();
      } else {
        backoff.pause([&](Clock::duration nap) {
          std::unique_lock lock(shared_.mutex);
          shared_.for_progress.wait_for(lock, nap);
        });
      }
    }
  }

 private:
  void report(const auto& change) {
    const std::scoped_lock lock(shared_.mutex);
    change();
  }

  /// Takes the next round if there is room for it. Returns false if the connection is closing.
  bool await_work() {
    std::unique_lock lock(shared_.mutex);
    shared_.for_progress.wait(lock, [&] {
      return shared_.is_closing || !shared_.posted.empty() || next_ || launching_ ||
             !running_.empty();
    });
    if (!next_ && !shared_.posted.empty()) {
      next_ = std::move(shared_.posted.front());
      shared_.posted.pop_front();
    }
    return !shared_.is_closing;
  }

  /// Returns whether any round has made progress.
  bool advance() {
    // Kernels may also exit on an error, so an event counts only if NCCL reports none *after* it.
    const auto unfinished = std::ranges::find_if_not(running_, &device::CudaEvent::done);
    const auto completed = static_cast<std::size_t>(unfinished - running_.begin());
    if (!communicator_.ready("running a round")) {
      return false;
    }
    const bool moves = completed > 0 || launching_ || next_;
    running_.erase(running_.begin(), unfinished);
    report([&] { shared_.completed += completed; });

    // NCCL launches the group from a thread of its own, so an earlier event could precede it.
    if (const std::optional<Round> round = std::exchange(launching_, std::nullopt)) {
      for (NcclFence* fence : fences_of(*round, &Transfer::signals)) {
        fence->follow_round(communicator_.stream());
      }
      running_.emplace_back(gpu_).record(communicator_.stream());
    }
    launching_ = std::exchange(next_, std::nullopt);
    if (launching_ && !launching_->empty()) {  // NCCL leaks a little memory for an empty group
      for (NcclFence* fence : fences_of(*launching_, &Transfer::after)) {
        fence->hold_back(communicator_.stream());
      }
      communicator_.launch(*launching_);
    }
    return moves;
  }

  int gpu_;
  NcclCommunicator& communicator_;
  NcclSharedState& shared_;
  // A round passes through these three stages in order.
  std::optional<Round> next_;
  std::optional<Round> launching_;
  std::deque<device::CudaEvent> running_;
};

/// The body of the owner thread.
void own_communicator(NcclSharedState& shared, const NcclRank& self, const ncclUniqueId& id) {
  std::optional<device::OnGpu> on;
  std::optional<NcclCommunicator> communicator;
  std::jthread progress;
  shared.attempt([&] {
    on.emplace(self.gpu);
    communicator.emplace(self.gpu).start(self, id);
    progress = std::jthread(
        [&] { shared.attempt([&] { NcclProgress(self.gpu, *communicator, shared).run(); }); });
  });

  // After a failure too, the communicator lives until the caller has heard of it. Peers would
  // otherwise fail as well, and might be the first to be blamed.
  std::unique_lock lock(shared.mutex);
  shared.for_owner.wait(lock, [&] { return shared.is_closing; });
  const bool is_orderly = shared.is_orderly;
  std::shared_ptr<void> lent = std::move(shared.lent);
  lock.unlock();
  if (!communicator) {
    return;
  }
  try {
    if (!is_orderly || !communicator->destroy()) {
      communicator->abort();
    }
    progress = {};
    device::check_cuda(cudaStreamSynchronize(communicator->stream()),
                       "waiting for NCCL's kernels to stop");
  } catch (const Failure& failure) {
    log::warn(text("NCCL did not shut down, so its buffers are kept: ", failure.what()));
    keep_for_ever(std::move(lent));
  }
}

class NcclConnection final : public Connection {
 public:
  NcclConnection(const NcclRank& self, const ncclUniqueId& id)
      : owner_([=, shared = shared_] { own_communicator(*shared, self, id); }) {}
  NcclConnection(const NcclConnection&) = delete;
  NcclConnection& operator=(const NcclConnection&) = delete;

  ~NcclConnection() override { close(is_established_ && in_flight_ == 0, nullptr); }

  void post(Round round) override {
    round = admit(std::move(round));
    const std::scoped_lock lock(shared_->mutex);
    shared_->posted.push_back(std::move(round));
    ++in_flight_;
    shared_->for_progress.notify_one();
  }

  std::size_t poll() override {
    const std::scoped_lock lock(shared_->mutex);
    if (shared_->failure) {
      std::rethrow_exception(shared_->failure);
    }
    is_established_ = shared_->is_established;
    in_flight_ -= shared_->completed;
    return std::exchange(shared_->completed, 0);
  }

  [[nodiscard]] bool established() const override { return is_established_; }

  void abort(std::shared_ptr<void> lent) noexcept override { close(false, std::move(lent)); }

 private:
  void close(bool is_orderly, std::shared_ptr<void> lent) noexcept {
    std::unique_lock lock(shared_->mutex);
    if (std::exchange(shared_->is_closing, true)) {
      return;
    }
    shared_->is_orderly = is_orderly;
    shared_->lent = std::move(lent);
    shared_->for_progress.notify_one();
    shared_->for_owner.notify_one();
    lock.unlock();
    if (!owner_.finish_by(Clock::now() + kNcclTeardownLimit)) {
      log::warn("NCCL is slow to shut down, and is left to finish in the background");
    }
  }

  std::shared_ptr<NcclSharedState> shared_ = std::make_shared<NcclSharedState>();
  DetachableThread owner_;
  std::size_t in_flight_ = 0;
  bool is_established_ = false;
};

}  // namespace

std::unique_ptr<Connection> nccl_connection(const NcclRank& self, const ncclUniqueId& id) {
  return std::make_unique<NcclConnection>(self, id);
}

std::unique_ptr<Fence> nccl_fence(int gpu) { return std::make_unique<NcclFence>(gpu); }

}  // namespace weightcast::transport
