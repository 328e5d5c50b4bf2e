#include "update/tapped_world.hpp"

#include <algorithm>

#include "control/mpi_channel.hpp"
#include "support/ranks.hpp"
#include "support/store.hpp"
#include "transport/mpi.hpp"
#include "world/store_world.hpp"

namespace weightcast::test {
namespace {

MPI_Comm duplicate_world() {
  MPI_Comm comm = MPI_COMM_NULL;
  MPI_Comm_dup(MPI_COMM_WORLD, &comm);
  MPI_Comm_set_errhandler(comm, MPI_ERRORS_RETURN);
  return comm;
}

/// With the gloo backend, the World whose channels and transport all tapped ones use. Its seats
/// only put the ranks in order, since each test gives out roles of its own.
World::Backend* over_store() {
  static const std::shared_ptr<World::Backend> backend = [] {
    const world::Seat seat =
        rank() == 0 ? world::Seat{.engine = {}, .engines = size() - 1} : world::Seat{rank()};
    return options().transport == Transport::torch
               ? world::store_backend(shared_store(), seat, {}, "host")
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

  void send(int to, Bytes bytes) override {
    tap()->control_bytes += bytes.size();
    real().send(to, std::move(bytes));
  }
  std::optional<control::Envelope> receive() override {
    std::optional<control::Envelope> envelope = real().receive();
    return envelope && tap()->loses && tap()->loses(envelope->bytes) ? std::nullopt : envelope;
  }
  bool flushed() override { return real().flushed(); }
  bool has_hub() const override { return real().has_hub(); }
};

struct TappedConnection final : Tapped<transport::Connection> {
  using Tapped::Tapped;

  void post(transport::Round round) override {
    for (const transport::Transfer& transfer : round) {
      ++tap()->transfers;
      tap()->largest_transfer = std::max(tap()->largest_transfer.load(), transfer.bytes.size());
    }
    real().post(std::move(round));
  }
  std::size_t poll() override { return real().poll(); }
  bool established() const override { return real().established(); }
  void abort(std::shared_ptr<void> lent) noexcept override { real().abort(std::move(lent)); }
};

struct TappedConnector final : Tapped<transport::Connector> {
  using Tapped::Tapped;

  device::Memory memory() const override { return real().memory(); }
  Bytes invite() override { return real().invite(); }
  std::unique_ptr<transport::Connection> connect(const Bytes& invitation) override {
    return std::make_unique<TappedConnection>(real().connect(invitation), tap());
  }
};

class TappedBackend final : public World::Backend {
 public:
  explicit TappedBackend(std::shared_ptr<Tap> tap) : tap_(std::move(tap)) {}

  int rank() const override { return test::rank(); }
  int size() const override { return test::size(); }
  std::string host() const override { return tap_->host; }
  std::unique_ptr<control::Channel> open_channel() override {
    return std::make_unique<TappedChannel>(fresh_channel(), tap_);
  }
  std::unique_ptr<transport::Connector> host_connector() override {
    return std::make_unique<TappedConnector>(
        store_ ? store_->host_connector() : transport::mpi_connector(data_), tap_);
  }
  Transport host_transport() const override {
    return store_ ? store_->host_transport() : Transport::mpi;
  }

 private:
  static MPI_Comm data() {
    static MPI_Comm comm = duplicate_world();
    return comm;
  }

  std::shared_ptr<Tap> tap_;
  MPI_Comm data_ = data();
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
