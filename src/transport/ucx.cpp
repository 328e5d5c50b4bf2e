// UCX moves bytes only while it is polled, and polling may call CUDA or block on the network. So
// each connection has a thread that makes all of its worker's calls, and `post` and `poll` only
// exchange rounds and counts with that thread.
#include "transport/ucx.hpp"

#include <array>
#include <condition_variable>
#include <exception>
#include <mutex>
#include <tuple>
#include <utility>

#include "base/detachable_thread.hpp"
#include "base/log.hpp"
#include "control/secret.hpp"
#include "transport/common.hpp"
#include "transport/gpu_context.hpp"
#include "transport/ucx_context.hpp"
#include "transport/ucx_worker.hpp"

namespace weightcast::transport {
namespace {

/// A relay forwards a segment once it has landed. Between GPUs of one node each is a CUDA copy,
/// which must be large enough to outlast its launch.
constexpr std::size_t kUcxHostSegmentBytes = std::size_t{1} << 20U;
constexpr std::size_t kUcxGpuSegmentBytes = std::size_t{4} << 20U;

/// As much as the smallest ring that a plan chooses for a large model.
constexpr std::size_t kUcxTrialBytes = std::size_t{32} << 20U;

constexpr std::chrono::microseconds kUcxLongestNapInRound{100};
/// An idle worker may still owe a peer an acknowledgement.
constexpr std::chrono::milliseconds kUcxLongestIdleNap{100};
/// A caller waits this long for a teardown, which then goes on in the background.
constexpr std::chrono::seconds kUcxTeardownLimit{2};

/// What a connection shares with its thread. The mutex is never held in a call to UCX.
struct UcxSharedState {
  std::mutex mutex;
  std::condition_variable for_thread;

  // Written by the connection.
  std::vector<Round> posted;
  bool is_closing = false;
  bool is_orderly = false;
  std::shared_ptr<void> lent;

  // Written by the thread.
  std::size_t completed = 0;
  std::exception_ptr failure;
};

/// Returns when the connection closes.
void drive_ucx_worker(UcxWorker& worker, UcxSharedState& shared) {
  Backoff busy(kUcxLongestNapInRound);
  Backoff idle(kUcxLongestIdleNap);
  std::size_t in_flight = 0;
  std::size_t completed = 0;
  while (true) {
    std::unique_lock lock(shared.mutex);
    shared.completed += completed;
    if (shared.is_closing) {
      return;
    }
    std::vector<Round> rounds = std::exchange(shared.posted, {});
    lock.unlock();

    for (Round& round : rounds) {
      worker.post(std::move(round));
    }
    in_flight += rounds.size();
    completed = in_flight > 0 || !is_ucx_unloading() ? worker.poll() : 0;
    in_flight -= completed;
    if (worker.take_activity() || completed > 0 || !rounds.empty()) {
      busy.reset();
      idle.reset();
      continue;
    }
    (in_flight > 0 ? busy : idle).pause([&](Clock::duration nap) {
      lock.lock();
      shared.for_thread.wait_for(lock, nap,
                                 [&] { return shared.is_closing || !shared.posted.empty(); });
    });
  }
}

/// The body of a connection's thread.
void own_ucx_worker(UcxWorker& worker, UcxSharedState& shared, std::optional<int> gpu) {
  const UcxLogScope logging(log::warn);
  std::shared_ptr<void> context;
  try {
    context = enter_gpu_context(gpu);
    drive_ucx_worker(worker, shared);
  } catch (const std::exception&) {
    const std::scoped_lock lock(shared.mutex);
    shared.failure = std::current_exception();
  }

  // After a failure too, the worker lives until the caller has heard of it. Peers would otherwise
  // fail as well, and might be the first to be blamed.
  std::unique_lock lock(shared.mutex);
  shared.for_thread.wait(lock, [&] { return shared.is_closing; });
  const bool is_orderly = shared.is_orderly && !shared.failure;
  std::shared_ptr<void> lent = std::move(shared.lent);
  lock.unlock();
  if (is_orderly) {
    worker.flush();
  }
  worker.abort(std::move(lent));
}

class UcxConnection final : public Connection {
 public:
  UcxConnection(const std::shared_ptr<UcxWorker>& worker, std::optional<int> gpu)
      : thread_([worker, gpu, shared = shared_] { own_ucx_worker(*worker, *shared, gpu); }) {}
  UcxConnection(const UcxConnection&) = delete;
  UcxConnection& operator=(const UcxConnection&) = delete;

  ~UcxConnection() override { close(/*is_orderly=*/true, nullptr); }

  void post(Round round) override {
    round = admit(std::move(round));
    const std::scoped_lock lock(shared_->mutex);
    shared_->posted.push_back(std::move(round));
    shared_->for_thread.notify_one();
  }

  std::size_t poll() override {
    is_established_ = true;  // pairs of ranks connect when they first have a flow
    const std::scoped_lock lock(shared_->mutex);
    if (shared_->failure && shared_->completed == 0) {
      std::rethrow_exception(shared_->failure);
    }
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
    shared_->for_thread.notify_one();
    lock.unlock();
    if (!thread_.finish_by(Clock::now() + kUcxTeardownLimit)) {
      log::warn("UCX is slow to shut down, and is left to finish in the background");
    }
  }

  std::shared_ptr<UcxSharedState> shared_ = std::make_shared<UcxSharedState>();
  DetachableThread thread_;
  bool is_established_ = false;
};

/// A unique id is the key of the connection's tags.
class UcxConnector final : public Connector {
 public:
  UcxConnector(std::vector<int> members, int rank, std::optional<int> gpu, device::Memory memory)
      : members_(std::move(members)), rank_(rank), gpu_(gpu), memory_(memory) {}

  [[nodiscard]] device::Memory memory() const override { return memory_; }

  std::shared_ptr<void> register_memory(std::span<std::byte> memory) override {
    const std::shared_ptr<void> context = enter_gpu_context(gpu_);
    return UcxContext::get().register_memory(memory);
  }

  Bytes make_unique_id() override { return encode(control::random_id()); }

  Bytes make_address() override {
    const std::shared_ptr<void> context = enter_gpu_context(gpu_);
    const UcxLogScope logging(log::warn);
    addresses_.clear();
    worker_ = std::make_shared<UcxWorker>(
        members_, rank_,
        memory_ == device::Memory::gpu ? kUcxGpuSegmentBytes : kUcxHostSegmentBytes);
    return encode(worker_->address());
  }

  void learn_addresses(const std::map<int, Bytes>& addresses) override {
    for (const auto& [rank, address] : addresses) {
      addresses_[rank] = decode<UcxAddress>(address);
    }
  }

  std::unique_ptr<Connection> connect(const Bytes& unique_id) override {
    const auto key = decode<std::uint64_t>(unique_id);
    for (const int member : members_) {
      if (!worker_ || !addresses_.contains(member)) {
        throw Failure(text("rank ", member, " has given no UCX address for this connection"));
      }
    }
    worker_->join(key, std::exchange(addresses_, {}));
    return std::make_unique<UcxConnection>(std::exchange(worker_, nullptr), gpu_);
  }

 private:
  std::vector<int> members_;
  int rank_;
  std::optional<int> gpu_;
  device::Memory memory_;
  // These two are for the next connection.
  std::shared_ptr<UcxWorker> worker_;
  std::map<int, UcxAddress> addresses_;
};

}  // namespace

Setup::Ucx describe_ucx() {
  try {
    // A low `ulimit -l` must show now, while the job can still choose another transport.
    const auto memory = std::make_unique_for_overwrite<std::array<std::byte, kUcxTrialBytes>>();
    std::ignore = UcxContext::get().register_memory(*memory);
    return UcxContext::get().describe();
  } catch (const Failure& failure) {
    return {.obstacle = failure.what()};
  }
}

std::unique_ptr<Connector> ucx_connector(const std::vector<int>& members, int rank,
                                         std::optional<int> gpu, device::Memory memory) {
  return std::make_unique<UcxConnector>(members, rank, gpu, memory);
}

}  // namespace weightcast::transport
