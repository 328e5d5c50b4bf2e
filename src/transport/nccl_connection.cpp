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
#include <deque>
#include <exception>
#include <mutex>
#include <optional>
#include <set>
#include <thread>
#include <utility>

#include "base/backoff.hpp"
#include "base/failure.hpp"
#include "base/log.hpp"
#include "base/text.hpp"
#include "device/cuda_call.hpp"
#include "transport/common.hpp"
#include "transport/threaded_connection.hpp"

namespace weightcast::transport {
namespace {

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

/// A round is one group. All go on one stream, which orders a send after the receive that feeds it.
class NcclProgress {
 public:
  NcclProgress(int gpu, NcclCommunicator& communicator, Handoff& shared)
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
          shared_.on_post_or_close.wait_for(lock, nap);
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
    shared_.on_post_or_close.wait(lock, [&] {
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
  Handoff& shared_;
  // A round passes through these three stages in order.
  std::optional<Round> next_;
  std::optional<Round> launching_;
  std::deque<device::CudaEvent> running_;
};

/// The body of the owner thread.
void own_communicator(Handoff& shared, const NcclRank& self, const ncclUniqueId& id) {
  std::optional<device::OnGpu> on;
  std::optional<NcclCommunicator> communicator;
  std::jthread progress;
  shared.attempt([&] {
    on.emplace(self.gpu);
    communicator.emplace(self.gpu).start(self, id);
    progress = std::jthread(
        [&] { shared.attempt([&] { NcclProgress(self.gpu, *communicator, shared).run(); }); });
  });

  auto [is_orderly, lent] = shared.await_closing();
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

class NcclConnection final : public ThreadedConnection {
 public:
  NcclConnection(const NcclRank& self, const ncclUniqueId& id)
      : ThreadedConnection("NCCL", kNcclTeardownLimit,
                           [=](Handoff& shared) { own_communicator(shared, self, id); }) {}
  ~NcclConnection() override { close({.is_orderly = is_established_ && in_flight_ == 0}); }

  void post(Round round) override {
    ThreadedConnection::post(std::move(round));
    ++in_flight_;
  }

  std::size_t poll() override {
    Handoff& shared = handoff();
    const std::scoped_lock lock(shared.mutex);
    if (shared.failure) {
      std::rethrow_exception(shared.failure);
    }
    is_established_ = shared.is_established;
    in_flight_ -= shared.completed;
    return std::exchange(shared.completed, 0);
  }

  [[nodiscard]] bool established() const override { return is_established_; }

 private:
  std::size_t in_flight_ = 0;
  bool is_established_ = false;
};

}  // namespace

std::unique_ptr<Connection> nccl_connection(const NcclRank& self, const ncclUniqueId& id) {
  return std::make_unique<NcclConnection>(self, id);
}

std::unique_ptr<Fence> nccl_fence(int gpu) { return std::make_unique<NcclFence>(gpu); }

}  // namespace weightcast::transport
