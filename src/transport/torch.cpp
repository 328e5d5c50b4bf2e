#include "transport/torch.hpp"

#include <c10/core/impl/VirtualGuardImpl.h>

#include <condition_variable>
#include <deque>
#include <mutex>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>

#include "base/codec.hpp"
#include "base/detachable_thread.hpp"
#include "base/log.hpp"
#include "base/text.hpp"
#include "transport/backend_driver.hpp"
#include "transport/c10d_error.hpp"
#include "transport/common.hpp"
#include "transport/sealed_store.hpp"

namespace weightcast::transport {
namespace {

/// This timeout is long because weightcast enforces its own, and some backends end the process when
/// theirs expires.
constexpr std::chrono::minutes kBackendTimeout{30};
/// Gloo closes all its sockets when a wait times out, so waits are as long as it allows.
constexpr std::chrono::days kLongestWait{24};
/// A caller waits this long for a backend to shut down, which then goes on in the background.
constexpr std::chrono::seconds kShutdownLimit{2};
/// A connection that is still being made holds no buffer, and may be stuck on a frozen peer.
constexpr std::chrono::milliseconds kUnmadeShutdownLimit{250};

/// What a connection shares with its thread.
struct SharedState {
  std::mutex mutex;
  std::condition_variable changed;

  // From the connection.
  std::deque<Round> posted;
  bool is_closing = false;
  bool is_aborted = false;
  std::shared_ptr<void> lent;

  // From the thread.
  bool is_established = false;
  std::size_t completed = 0;
  std::optional<std::string> failure;
  c10::intrusive_ptr<c10d::Work> awaited;  ///< aborting it releases the thread

  void throw_if_closing() {
    const std::scoped_lock lock(mutex);
    if (is_closing) {
      throw Failure("the connection was closed");
    }
  }
};

/// Makes, uses and shuts down one backend. Any call to c10d can block, so this runs on a thread
/// that may be left behind.
class BackendThread {
 public:
  BackendThread(TorchGroup group, std::shared_ptr<SharedState> state)
      : group_(std::move(group)), state_(std::move(state)) {}

  void run(std::uint64_t id, bool made_id) {
    const std::string prefix = text(group_.name, "/backend/", std::hex, id);
    const auto keys = c10::make_intrusive<c10d::PrefixStore>(prefix, group_.store);
    const bool is_healthy = attempt([&] {
      if (group_.device) {
        // The default stream would put the copies in line with the model's own work.
        const c10::impl::VirtualGuardImpl device(group_.device->type());
        device.setDevice(*group_.device);
        device.exchangeStream(device.getNewStream(*group_.device));
      }
      connect(c10::make_intrusive<SealedStore>(keys, prefix, group_.secret,
                                               [state = state_] { state->throw_if_closing(); }));
      run_rounds();
    });
    shut_down(is_healthy);
    // Only the rank that made the id deletes the keys. For the others, the store may be gone by
    // now.
    if (made_id) {
      attempt([&] {
        for (const std::string& key : keys->listKeys()) {
          keys->deleteKey(key);
        }
      });
    }
  }

 private:
  /// Says whether `work` succeeded. The first failure is kept for the connection to report.
  bool attempt(const auto& work) {
    try {
      work();
      return true;
    } catch (const std::exception& error) {
      const std::scoped_lock lock(state_->mutex);
      state_->failure = state_->failure.value_or(reason_for(error));
      return false;
    }
  }

  void connect(const weightcast::Store& store) {
    // A backend's constructor may wait for the other ranks, and cannot be cancelled. So the ranks
    // first meet in the store.
    if (store->add("arrivals", 1) == group_.size) {
      store->set("complete", std::string("yes"));
    }
    try {
      store->wait({"complete"});
    } catch (const Failure&) {
      if (store->add("arrivals", -1) <= 0) {
        store->deleteKey("arrivals");  // the rank that cleans up may already have done so
      }
      throw;
    }
    backend_ = group_.make_backend(store, group_.rank, group_.size, kBackendTimeout);
    if (!backend_) {
      throw Failure("the backend's factory returned none");
    }
    // Some backends connect at their first collective. With the others, no rank may finish and
    // close its sockets while another is still connecting.
    std::vector ranks{at::ones({1}, at::TensorOptions(at::kInt).device(group_.device))};
    backend_->allreduce(ranks)->wait();
    if (const int count = ranks.front().item<int>(); count != group_.size) {
      throw Failure(text("the backend joined ", count, " ranks and not ", group_.size,
                         "; it must make a new backend from the store, rank and size it is given"));
    }
  }

  void run_rounds() {
    std::unique_lock lock(state_->mutex);
    state_->is_established = true;
    while (true) {
      state_->changed.wait(lock, [&] { return state_->is_closing || !state_->posted.empty(); });
      if (state_->is_closing) {
        return;
      }
      Round round = std::move(state_->posted.front());
      state_->posted.pop_front();
      lock.unlock();
      if (group_.device) {
        run_on_device(*backend_, *group_.device, std::move(round),
                      [this](const auto& work) { await_device(work); });
      } else {
        run_on_host(*backend_, round, [this](const auto& work) { await_host(work); });
      }
      lock.lock();
      ++state_->completed;
    }
  }

  /// Gloo's operations cannot be polled, so this blocks, and `close` aborts the operation.
  void await_host(const c10::intrusive_ptr<c10d::Work>& work) const {
    {
      const std::scoped_lock lock(state_->mutex);
      state_->awaited = work;
    }
    state_->throw_if_closing();
    if (!work->wait(kLongestWait)) {
      throw Failure("a transfer was aborted");
    }
  }

  void await_device(const c10::intrusive_ptr<c10d::Work>& work) const {
    for (const Backoff backoff; !work->isCompleted(); backoff.pause()) {
      state_->throw_if_closing();
    }
    // Work that failed counts as completed, and not every backend's `wait` says so.
    if (const std::exception_ptr error = work->exception()) {
      std::rethrow_exception(error);
    }
    work->wait();
  }

  void shut_down(bool is_healthy) {
    // After a failure too, the sockets stay open until the caller has heard of it. Peers would
    // otherwise fail as well, and might be the first to be blamed.
    std::unique_lock lock(state_->mutex);
    state_->changed.wait(lock, [&] { return state_->is_closing; });
    const bool is_orderly = is_healthy && !state_->is_aborted;
    const std::shared_ptr<void> lent = std::move(state_->lent);
    c10::intrusive_ptr<c10d::Work> work = std::move(state_->awaited);
    lock.unlock();
    if (backend_) {
      attempt([&] { is_orderly ? backend_->shutdown() : backend_->abort(); });
    }
    work.reset();
    backend_.reset();
  }

  TorchGroup group_;
  std::shared_ptr<SharedState> state_;
  c10::intrusive_ptr<c10d::Backend> backend_;
};

class TorchConnection final : public Connection {
 public:
  TorchConnection(const TorchGroup& group, std::uint64_t id, bool made_id)
      : thread_([group, state = state_, id, made_id] {
          BackendThread(group, state).run(id, made_id);
        }) {}
  TorchConnection(const TorchConnection&) = delete;
  TorchConnection& operator=(const TorchConnection&) = delete;

  ~TorchConnection() override { close(/*is_aborted=*/in_flight_ > 0, nullptr); }

  void post(Round round) override {
    round = admit(std::move(round));
    const std::scoped_lock lock(state_->mutex);
    state_->posted.push_back(std::move(round));
    state_->changed.notify_one();
    ++in_flight_;
  }

  std::size_t poll() override {
    const std::scoped_lock lock(state_->mutex);
    if (state_->failure) {
      throw Failure(text("torch.distributed", state_->is_established ? "" : " could not connect",
                         ": ", *state_->failure));
    }
    is_established_ = state_->is_established;
    in_flight_ -= state_->completed;
    return std::exchange(state_->completed, 0);
  }

  [[nodiscard]] bool established() const override { return is_established_; }

  void abort(std::shared_ptr<void> lent) noexcept override {
    close(/*is_aborted=*/true, std::move(lent));
  }

 private:
  void close(bool is_aborted, std::shared_ptr<void> lent) noexcept {
    std::unique_lock lock(state_->mutex);
    if (std::exchange(state_->is_closing, true)) {
      return;
    }
    state_->is_aborted = is_aborted;
    state_->lent = std::move(lent);
    state_->changed.notify_one();
    const Clock::duration limit = state_->is_established ? kShutdownLimit : kUnmadeShutdownLimit;
    try {
      if (state_->awaited && is_aborted) {
        state_->awaited->abort();
      }
    } catch (const std::exception& error) {
      log::debug(reason_for(error));  // not every backend can abort a single operation
    }
    lock.unlock();
    if (!thread_.finish_by(Clock::now() + limit)) {
      log::warn("torch.distributed is slow to shut down, and is left to finish in the background");
    }
  }

  std::shared_ptr<SharedState> state_ = std::make_shared<SharedState>();
  DetachableThread thread_;
  std::size_t in_flight_ = 0;
  bool is_established_ = false;
};

/// A unique id is a random number, which names the connection's keys.
class TorchConnector final : public Connector {
 public:
  explicit TorchConnector(TorchGroup group) : group_(std::move(group)) {}

  [[nodiscard]] device::Memory memory() const override { return device::Memory::host; }
  Bytes make_unique_id() override { return last_made_ = encode(control::random_id()); }
  std::unique_ptr<Connection> connect(const Bytes& unique_id) override {
    return std::make_unique<TorchConnection>(group_, decode<std::uint64_t>(unique_id),
                                             unique_id == last_made_);
  }

 private:
  TorchGroup group_;
  Bytes last_made_;
};

}  // namespace

std::unique_ptr<Connector> torch_connector(TorchGroup group) {
  return std::make_unique<TorchConnector>(std::move(group));
}

}  // namespace weightcast::transport
