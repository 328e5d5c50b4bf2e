#include "transport/torch.hpp"

#include <c10/core/impl/VirtualGuardImpl.h>

#include <condition_variable>
#include <mutex>
#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>

#include "base/codec.hpp"
#include "base/detachable_thread.hpp"
#include "base/log.hpp"
#include "base/text.hpp"
#include "control/c10d_call.hpp"
#include "transport/carrier.hpp"
#include "transport/common.hpp"

namespace weightcast::transport {
namespace {

/// Deadlines are the caller's, and some backends end the process when their own has passed.
constexpr std::chrono::minutes kBackendTimeout{30};
/// A caller waits this long for a teardown, which then goes on in the background.
constexpr std::chrono::seconds kCarrierTeardownLimit{2};
/// A connection that is still being made holds no buffer, and may be stuck on a frozen peer.
constexpr std::chrono::milliseconds kUnmadeTeardownLimit{250};

/// What a connection shares with its thread.
struct Desk {
  std::mutex mutex;
  std::condition_variable woken;
  bool is_awake = false;

  // From the connection.
  std::vector<Round> posted;
  bool is_closing = false;
  bool is_aborted = false;
  std::shared_ptr<void> lent;

  // From the thread.
  bool is_established = false;
  std::size_t completed = 0;
  std::optional<std::string> failure;

  [[nodiscard]] bool should_close() {
    const std::scoped_lock lock(mutex);
    return is_closing;
  }

  /// Makes a change, and has the thread look at it.
  void wake(const auto& change) {
    const std::scoped_lock lock(mutex);
    change();
    is_awake = true;
    woken.notify_one();
  }
};

/// A connection's keys. A wait for one ends when the connection is closed, so that a peer which
/// dies in the rendezvous does not strand this rank's thread there.
class Rendezvous final : public c10d::PrefixStore {
 public:
  Rendezvous(std::string prefix, weightcast::Store client, const std::shared_ptr<Desk>& desk)
      : PrefixStore(std::move(prefix), std::move(client)), desk_(desk) {}

  /// Returns false if the connection is closed first.
  [[nodiscard]] bool await(const std::vector<std::string>& keys) {
    const Backoff backoff(std::chrono::milliseconds(20));
    for (; !check(keys); backoff.pause()) {
      if (const std::shared_ptr<Desk> desk = desk_.lock(); !desk || desk->should_close()) {
        return false;
      }
    }
    return true;
  }

  void wait(const std::vector<std::string>& keys) override {
    if (!await(keys)) {
      throw Failure("the connection was closed before all ranks had come");
    }
  }
  void wait(const std::vector<std::string>& keys,
            const std::chrono::milliseconds& /*timeout*/) override {
    wait(keys);
  }
  std::vector<std::uint8_t> get(const std::string& key) override {
    wait({key});
    return PrefixStore::get(key);
  }
  std::vector<std::vector<std::uint8_t>> multiGet(const std::vector<std::string>& keys) override {
    wait(keys);
    return PrefixStore::multiGet(keys);
  }

 private:
  std::weak_ptr<Desk> desk_;
};

/// The life of one backend, on a thread that may be left behind: any call to c10d can block.
class Driver {
 public:
  Driver(std::shared_ptr<const TorchGroup> group, std::shared_ptr<Desk> desk)
      : group_(std::move(group)), desk_(std::move(desk)) {}

  void run(std::uint64_t unique_id, bool is_inviter) {
    const bool is_healthy = attempt([&] {
      if (group_->device) {
        c10::impl::VirtualGuardImpl(group_->device->type()).setDevice(*group_->device);
      }
      store_ = c10::make_intrusive<Rendezvous>(
          text(group_->name, '/', control::kWireFolder, '/', std::hex, unique_id),
          group_->clients.take(), desk_);
      if (meet()) {
        connect();
        carry();
      }
    });
    tear_down(is_healthy);
    // The others leave the store alone, since its host may have gone by now.
    if (is_inviter && store_) {
      attempt([&] {
        for (const std::string& key : store_->listKeys()) {
          store_->deleteKey(key);
        }
      });
    }
    if (is_healthy) {
      group_->clients.give_back(store_->getUnderlyingStore());
    }
  }

 private:
  bool attempt(const auto& work) {
    try {
      work();
      return true;
    } catch (const std::exception& error) {
      const std::scoped_lock lock(desk_->mutex);
      if (!desk_->failure) {
        desk_->failure = control::reason_for(error);
      }
      return false;
    }
  }

  /// Returns whether all ranks came. A backend that waits for them may do so beyond recall.
  bool meet() {
    if (store_->add("arrivals", 1) == group_->size) {
      store_->set("complete", std::string("yes"));
    }
    if (store_->await({"complete"})) {
      return true;
    }
    store_->add("arrivals", -1);  // or a latecomer would wait for this rank in the backend
    return false;
  }

  void connect() {
    backend_ = group_->make_backend(store_, group_->rank, group_->size, kBackendTimeout);
    if (!backend_) {
      throw Failure("the backend's factory returned none");
    }
    // Some backends connect at their first collective. With the others, no rank may finish and
    // close its sockets while another is still connecting.
    std::vector ranks{
        at::ones({1}, at::TensorOptions(at::kInt).device(group_->device.value_or(at::kCPU)))};
    backend_->allreduce(ranks)->wait();
    if (const int count = ranks.front().item<int>(); count != group_->size) {
      throw Failure(text("the backend joined ", count, " ranks and not ", group_->size,
                         "; it must make a new backend from the store, rank and size it is given"));
    }

    const auto wake = [desk = desk_] { desk->wake([] {}); };
    carrier_ = group_->device ? staged_carrier(*backend_, *group_->device, wake)
                              : direct_carrier(*backend_, wake, group_->world_ranks);
  }

  void carry() {
    std::unique_lock lock(desk_->mutex);
    desk_->is_established = true;
    while (true) {
      desk_->woken.wait(lock, [&] { return std::exchange(desk_->is_awake, false); });
      if (desk_->is_closing) {
        return;
      }
      std::vector<Round> rounds = std::exchange(desk_->posted, {});
      lock.unlock();
      for (Round& round : rounds) {
        carrier_->post(std::move(round));
      }
      const std::size_t completed = carrier_->advance();
      lock.lock();
      desk_->completed += completed;
    }
  }

  void tear_down(bool is_healthy) {
    // After a failure too, the sockets stay open until the caller has heard of it. Peers would
    // otherwise fail as well, and might be the first to be blamed.
    std::unique_lock lock(desk_->mutex);
    desk_->woken.wait(lock, [&] { return desk_->is_closing; });
    const bool is_orderly = is_healthy && !desk_->is_aborted;
    const std::shared_ptr<void> lent = std::move(desk_->lent);
    lock.unlock();

    if (backend_) {
      attempt([&] { is_orderly ? backend_->shutdown() : backend_->abort(); });
    }
    carrier_.reset();
    backend_.reset();
  }

  std::shared_ptr<const TorchGroup> group_;
  std::shared_ptr<Desk> desk_;
  c10::intrusive_ptr<Rendezvous> store_;
  c10::intrusive_ptr<c10d::Backend> backend_;
  std::unique_ptr<Carrier> carrier_;
};

class TorchConnection final : public Connection {
 public:
  TorchConnection(std::shared_ptr<const TorchGroup> group, std::uint64_t unique_id, bool is_inviter)
      : driver_([group = std::move(group), desk = desk_, unique_id, is_inviter] {
          Driver(group, desk).run(unique_id, is_inviter);
        }) {}
  TorchConnection(const TorchConnection&) = delete;
  TorchConnection& operator=(const TorchConnection&) = delete;

  ~TorchConnection() override { close(/*is_aborted=*/in_flight_ > 0, nullptr); }

  void post(Round round) override {
    round = admit(std::move(round));
    desk_->wake([&] { desk_->posted.push_back(std::move(round)); });
    ++in_flight_;
  }

  std::size_t poll() override {
    const std::scoped_lock lock(desk_->mutex);
    if (desk_->failure) {
      throw Failure(text("torch.distributed", desk_->is_established ? "" : " could not connect",
                         ": ", *desk_->failure));
    }
    is_established_ = desk_->is_established;
    in_flight_ -= desk_->completed;
    return std::exchange(desk_->completed, 0);
  }

  [[nodiscard]] bool established() const override { return is_established_; }

  void abort(std::shared_ptr<void> lent) noexcept override {
    close(/*is_aborted=*/true, std::move(lent));
  }

 private:
  void close(bool is_aborted, std::shared_ptr<void> lent) noexcept {
    if (std::exchange(is_closed_, true)) {
      return;
    }
    Clock::duration limit = kCarrierTeardownLimit;
    desk_->wake([&] {
      if (!desk_->is_established) {
        limit = kUnmadeTeardownLimit;
      }
      desk_->is_closing = true;
      desk_->is_aborted = is_aborted;
      desk_->lent = std::move(lent);
    });
    if (!driver_.finish_by(Clock::now() + limit)) {
      log::warn("torch.distributed is slow to shut down, and is left to finish in the background");
    }
  }

  std::shared_ptr<Desk> desk_ = std::make_shared<Desk>();
  DetachableThread driver_;
  std::size_t in_flight_ = 0;
  bool is_established_ = false;
  bool is_closed_ = false;
};

/// An invitation is a random number, which names the connection's keys.
class TorchConnector final : public Connector {
 public:
  explicit TorchConnector(TorchGroup group)
      : group_(std::make_shared<TorchGroup>(std::move(group))) {}

  [[nodiscard]] device::Memory memory() const override { return device::Memory::host; }

  Bytes make_unique_id() override { return last_made_ = encode(control::fresh_id()); }

  std::unique_ptr<Connection> connect(const Bytes& unique_id) override {
    if (unique_id.size() != sizeof(std::uint64_t)) {
      throw Failure("the invitation is not one from the torch transport");
    }
    return std::make_unique<TorchConnection>(group_, decode<std::uint64_t>(unique_id),
                                             unique_id == last_made_);
  }

 private:
  std::shared_ptr<const TorchGroup> group_;
  Bytes last_made_;
};

}  // namespace

std::unique_ptr<Connector> torch_connector(TorchGroup group) {
  return std::make_unique<TorchConnector>(std::move(group));
}

}  // namespace weightcast::transport
