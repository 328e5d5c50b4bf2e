// UCX moves bytes only while it is polled, and polling may call CUDA or block on the network. So
// each connection has a thread that makes all of its worker's calls.
#include "transport/ucx.hpp"

#include <array>
#include <exception>
#include <list>
#include <mutex>
#include <tuple>
#include <utility>

#include "base/log.hpp"
#include "control/secret.hpp"
#include "transport/gpu_context.hpp"
#include "transport/threaded_connection.hpp"
#include "transport/ucx_context.hpp"
#include "transport/ucx_worker.hpp"

namespace weightcast::transport {
namespace {

/// A relay forwards a segment once it has landed. Between GPUs of one node each is a CUDA copy,
/// which must be large enough to outlast its launch.
constexpr std::size_t kUcxHostSegmentBytes = std::size_t{1} << 20U;
constexpr std::size_t kUcxGpuSegmentBytes = std::size_t{4} << 20U;

/// The size of a trial registration, which is that of the smallest ring for a large model.
constexpr std::size_t kUcxTrialBytes = std::size_t{32} << 20U;

constexpr std::chrono::microseconds kUcxLongestNapInRound{100};
/// An idle worker may still owe a peer an acknowledgement.
constexpr std::chrono::milliseconds kUcxLongestIdleNap{100};
constexpr std::chrono::seconds kUcxTeardownLimit{2};

/// Returns when the connection closes.
void drive_ucx_worker(UcxWorker& worker, Handoff& shared) {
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
    std::list<Round> rounds = std::exchange(shared.posted, {});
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
      shared.on_post_or_close.wait_for(lock, nap,
                                       [&] { return shared.is_closing || !shared.posted.empty(); });
    });
  }
}

/// The body of a connection's thread.
void own_ucx_worker(UcxWorker& worker, Handoff& shared, std::optional<int> gpu) {
  const UcxLogScope logging(log::warn);
  std::shared_ptr<void> context;
  const bool has_succeeded = shared.attempt([&] {
    context = enter_gpu_context(gpu);
    drive_ucx_worker(worker, shared);
  });
  auto [is_orderly, lent] = shared.await_closing();
  if (is_orderly && has_succeeded) {
    worker.flush();
  }
  worker.abort(std::move(lent));
}

class UcxConnection final : public ThreadedConnection {
 public:
  UcxConnection(const std::shared_ptr<UcxWorker>& worker, std::optional<int> gpu)
      : ThreadedConnection("UCX", kUcxTeardownLimit, [worker, gpu](Handoff& shared) {
          own_ucx_worker(*worker, shared, gpu);
        }) {}
  ~UcxConnection() override { close({.is_orderly = true}); }

  std::size_t poll() override {
    is_established_ = true;  // pairs of ranks connect when they first have a flow
    Handoff& shared = handoff();
    const std::scoped_lock lock(shared.mutex);
    if (shared.failure && shared.completed == 0) {
      std::rethrow_exception(shared.failure);
    }
    return std::exchange(shared.completed, 0);
  }

  [[nodiscard]] bool established() const override { return is_established_; }

 private:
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
