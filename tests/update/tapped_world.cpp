#include "update/tapped_world.hpp"

#include <algorithm>
#include <deque>

#include "membership/rendezvous/store_world.hpp"
#include "mpi/channel.hpp"
#include "mpi/transport.hpp"
#include "support/ranks.hpp"
#include "support/store.hpp"
#include "transport/ucx.hpp"

namespace weightcast::test {
namespace {

MPI_Comm duplicate_world() {
  MPI_Comm comm = MPI_COMM_NULL;
  MPI_Comm_dup(MPI_COMM_WORLD, &comm);
  MPI_Comm_set_errhandler(comm, MPI_ERRORS_RETURN);
  return comm;
}

/// With the tcp backend, the World whose channels and transport all tapped ones use. Its seats
/// only put the ranks in order, since each test gives out roles of its own.
World::Backend* over_store() {
  static const std::shared_ptr<World::Backend> backend = [] {
    using membership::Seat;
    const Seat seat = rank() == 0 ? Seat{.engine = {}, .engines = size() - 1} : Seat{rank()};
    return options().transport == Transport::torch
               ? membership::store_backend(shared_store(), {"host", seat}, {})
               : nullptr;
  }();
  return backend.get();
}

template <typename Interface>
class Tapped : public Interface {
 public:
  Tapped(std::unique_ptr<Interface> real, std::shared_ptr<Tap> tap)
      : real_(std::move(real)), tap_(std::move(tap)) {}

 protected:
  Interface& real() const { return *real_; }
  const std::shared_ptr<Tap>& tap() const { return tap_; }

 private:
  std::unique_ptr<Interface> real_;
  std::shared_ptr<Tap> tap_;
};

struct TappedChannel final : Tapped<control::Channel> {
  using Tapped::Tapped;

  void send(std::span<const int> to, const Bytes& bytes) override {
    tap()->control_bytes += to.size() * bytes.size();
    std::ignore = tap()->sees_sent(bytes);
    Bytes sent = bytes;
    if (const std::optional<BuildId> build = tap()->build) {
      std::ranges::copy(encode(*build), sent.begin());
    }
    real().send(to, sent);
  }
  std::optional<control::Envelope> receive() override {
    std::optional<control::Envelope> envelope = real().receive();
    if (!envelope || envelope->kind != control::Envelope::Kind::message) {
      return envelope;
    }
    if (const std::optional<BuildId> build = tap()->build) {
      std::ranges::copy(encode(*build), envelope->bytes.begin());  // so the two differ both ways
    }
    return tap()->loses(envelope->bytes) ? receive() : envelope;
  }
  bool flushed() override { return real().flushed(); }
  void stop_awaiting(int rank) override { real().stop_awaiting(rank); }
  bool notify(const std::function<void()>& wake) override { return real().notify(wake); }
};

struct TappedConnection final : Tapped<transport::Connection> {
  using Tapped::Tapped;

  void post(transport::Round round) override {
    auto& incoming = incoming_.emplace_back();
    for (const transport::Transfer& transfer : round) {
      if (transfer.bytes.size() == 1) {
        continue;
      }
      if (transfer.kind != transport::Transfer::Kind::send && transfer.peer != rank_ &&
          !transfer.bytes.empty()) {
        incoming.push_back(transfer.bytes);
      }
      if (transfer.kind == transport::Transfer::Kind::send && tap()->damages_sent) {
        tap()->damages_sent(transfer.bytes);
      }
      ++tap()->transfers;
      tap()->unchanging_sends += transfer.stays_unchanged ? 1 : 0;
      tap()->largest_transfer = std::max(tap()->largest_transfer.load(), transfer.bytes.size());
    }
    real().post(std::move(round));
  }
  std::size_t poll() override {
    const std::size_t completed = real().poll();
    for (std::size_t round = 0; round < completed; ++round) {
      if (tap()->damages) {
        std::ranges::for_each(incoming_.front(), std::ref(tap()->damages));
      }
      incoming_.pop_front();
    }
    return completed;
  }
  bool await_work(std::chrono::microseconds limit) override { return real().await_work(limit); }
  bool established() const override { return real().established(); }
  void abort(std::shared_ptr<void> lent) noexcept override { real().abort(std::move(lent)); }

 private:
  int rank_ = test::rank();
  std::deque<std::vector<std::span<std::byte>>> incoming_;  ///< of each round under way
};

struct TappedConnector final : Tapped<transport::Connector> {
  using Tapped::Tapped;

  device::Memory memory() const override { return real().memory(); }
  bool takes_any_buffer() const override { return real().takes_any_buffer(); }
  Bytes make_unique_id() override { return real().make_unique_id(); }
  Bytes make_address() override { return real().make_address(); }
  void learn_addresses(const std::map<int, Bytes>& addresses) override {
    real().learn_addresses(addresses);
  }
  std::shared_ptr<void> register_memory(std::span<std::byte> memory) override {
    return real().register_memory(memory);
  }
  std::unique_ptr<transport::Connection> connect(const Bytes& unique_id) override {
    if (tap()->breaks_connection) {
      throw Failure("out of memory");
    }
    return std::make_unique<TappedConnection>(real().connect(unique_id), tap());
  }
};

class TappedBackend final : public World::Backend {
 public:
  explicit TappedBackend(std::shared_ptr<Tap> tap) : tap_(std::move(tap)) { ports(); }

  int rank() const override { return test::rank(); }
  int size() const override { return test::size(); }
  membership::Member self() const override {
    // The hosts are made up, so the address must not pass for one that they cannot reach.
    return {.host = tap_->host};
  }
  bool is_star() const override { return store_ != nullptr; }
  std::unique_ptr<control::Channel> open_channel() override {
    return std::make_unique<TappedChannel>(fresh_channel(), tap_);
  }
  std::unique_ptr<transport::Connector> host_connector(const membership::View& view) override {
    if (host_transport() == Transport::ucx) {
      return std::make_unique<TappedConnector>(
          transport::ucx_connector(view.ranks(), rank(), std::nullopt, device::Memory::host), tap_);
    }
    if (store_ == nullptr) {
      return std::make_unique<TappedConnector>(
          transport::mpi_connector(data_, view.ranks(), rank()), tap_);
    }
    membership::View reachable = view;
    for (auto& [rank, member] : reachable.members) {
      member.address = {"127.0.0.1", ports().at(rank)};
    }
    return std::make_unique<TappedConnector>(store_->host_connector(reachable), tap_);
  }
  /// With the ucx backend, UCX counts as this World's own, so that its connections are tapped too.
  Transport host_transport() const override {
    return options().transport == Transport::nccl ? Transport::mpi : options().transport;
  }

 private:
  static std::shared_ptr<transport::MpiFabric> data() {
    static const auto fabric =
        std::make_shared<transport::MpiFabric>(transport::MpiFabric{duplicate_world()});
    return fabric;
  }

  static const std::vector<std::uint16_t>& ports() {
    static const std::vector<std::uint16_t> all = [] {
      std::vector<std::uint16_t> gathered(test::size());
      const std::uint16_t own = over_store() != nullptr ? over_store()->self().address.port : 0;
      MPI_Allgather(&own, 1, MPI_UINT16_T, gathered.data(), 1, MPI_UINT16_T, MPI_COMM_WORLD);
      return gathered;
    }();
    return all;
  }

  std::shared_ptr<Tap> tap_;
  std::shared_ptr<transport::MpiFabric> data_ = data();
  World::Backend* store_ = over_store();
};

}  // namespace

World tapped_world(std::shared_ptr<Tap> tap) {
  return World(std::make_shared<TappedBackend>(std::move(tap)));
}

std::unique_ptr<control::Channel> fresh_channel() {
  if (World::Backend* store = over_store()) {
    return store->open_channel();
  }
  static MPI_Comm comm = duplicate_world();
  static int channels = 0;
  return control::mpi_channel(comm, channels++);
}

}  // namespace weightcast::test
