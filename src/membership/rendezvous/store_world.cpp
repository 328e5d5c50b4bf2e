// A World whose processes find one another through a store.
#include "membership/rendezvous/store_world.hpp"

#include <unistd.h>

#include <array>
#include <climits>

#include "base/fork_safe.hpp"
#include "base/options.hpp"
#include "base/text.hpp"
#include "membership/rendezvous/client.hpp"
#include "membership/rendezvous/server.hpp"
#include "transport/among.hpp"
#include "transport/tcp.hpp"
#include "transport/torch.hpp"

namespace weightcast::membership {
namespace {

/// Makes a server or a client, and closes it when the returned handle goes. Its thread for the
/// store may keep the object alive for longer.
template <typename Side>
std::shared_ptr<Side> open_side(auto&&... arguments) {
  auto side = std::make_shared<Side>(std::forward<decltype(arguments)>(arguments)...);
  return {side.get(), [side](Side* /*same*/) { side->close(); }};
}

class StoreBackend final : public World::Backend {
 public:
  StoreBackend(const Store& store, Member self, const StoreOptions& options, BuildId build)
      : group_{store, control::Secret(options.secret), options.name, options.backend},
        self_(std::move(self)) {
    if (!options.backend_device.is_cpu()) {
      group_.device = options.backend_device;
    }
    std::string address = options.address;
    if (address.empty()) {
      const std::optional<control::Address> remote = address_of(store);
      address = remote ? control::address_towards(*remote) : "127.0.0.1";
    }
    if (!options.backend) {
      listener_ = std::make_shared<transport::TcpListener>(address, group_.secret);
      self_.address = listener_->address();
    }
    const RendezvousOptions joining{self_, group_.secret, options.join_timeout, options.on_wait,
                                    build};
    const auto key = [&] { return LeaderKey(store, options.name, group_.secret); };
    if (!self_.seat.engine && self_.seat.rank == 0) {
      server_ = open_side<RendezvousServer>(joining, key(), address, options.elastic);
      if (const std::optional<int> size = server_->form()) {
        take({.size = *size, .is_elastic = options.elastic});
        return;
      }
      if (options.elastic) {
        throw PlanError(
            "another trainer rank 0 has taken over this World's name; unless that was a restart, "
            "give each job its own");
      }
      server_.reset();  // and apply to the other rank 0, which then reports the conflict to all
    }
    client_ = open_side<RendezvousClient>(joining, key());
    take(client_->join());
  }

  [[nodiscard]] int rank() const override { return rank_; }
  [[nodiscard]] int size() const override { return size_; }
  [[nodiscard]] Member self() const override { return self_; }

  std::unique_ptr<control::Channel> open_channel() override {
    return server_ ? server_->open_channel() : client_->open_channel();
  }
  [[nodiscard]] bool is_star() const override { return true; }

  std::unique_ptr<transport::Connector> host_connector(const View& view) override {
    if (listener_) {
      std::map<int, control::Address> addresses;
      for (const auto& [rank, member] : view.members) {
        addresses[rank] = member.address;
      }
      return transport::tcp_connector(listener_, std::move(addresses), rank_);
    }
    return transport::connector_among(view.ranks(), rank_, [&](int number, int count) {
      transport::TorchGroup group = group_;
      group.rank = number;
      group.size = count;
      return transport::torch_connector(std::move(group));
    });
  }
  [[nodiscard]] Transport host_transport() const override { return Transport::torch; }

  [[nodiscard]] bool is_elastic() const override { return is_elastic_; }
  bool rejoin(const std::stop_token& stop, const std::function<void()>& on_wait) override {
    const std::optional<Seated> seated =
        outside_update(-1, text(self_.seat.name(), " cannot wait for another trainer"),
                       [&] { return client_->rejoin(stop, on_wait); });
    if (seated) {
      self_.seat.is_returning = true;
      take(*seated);
    }
    return seated.has_value();
  }

 private:
  void take(const Seated& seated) {
    size_ = std::max(seated.rank + 1, seated.size);
    rank_ = seated.rank;
    is_elastic_ = seated.is_elastic;
  }

  transport::TorchGroup group_;
  Member self_;
  std::shared_ptr<transport::TcpListener> listener_;  // unless a backend takes its place
  std::shared_ptr<RendezvousServer> server_;          // on trainer rank 0
  std::shared_ptr<RendezvousClient> client_;          // on every other rank
  std::atomic<int> rank_ = 0;
  std::atomic<int> size_ = 0;
  bool is_elastic_ = false;
};

World join_as(const Store& store, const Seat& seat, const StoreOptions& options) {
  std::array<char, HOST_NAME_MAX + 1> host{};
  gethostname(host.data(), host.size() - 1);
  return World(store_backend(store, {.host = host.data(), .seat = seat}, options));
}

}  // namespace

std::shared_ptr<World::Backend> store_backend(const Store& store, Member self,
                                              const StoreOptions& options, BuildId build) {
  if (!store) {
    throw UsageError("the store is null; get one from host_store() or connect_store()");
  }
  if (const std::optional<std::string> flaw = self.seat.flaw()) {
    throw UsageError(*flaw);
  }
  check_join_timeout(options.join_timeout);
  if (!options.backend && !options.backend_device.is_cpu()) {
    throw UsageError(text("backend_device is ", options.backend_device,
                          ", but the built-in transport takes host memory; give a backend too"));
  }
  const std::string context = text(self.seat.name(), " could not join");
  try {
    return outside_update(-1, context, [&] {
      return make_fork_safe<StoreBackend>(store, std::move(self), options, build);
    });
  } catch (const DroppedError& displaced) {
    throw PlanError(displaced.what());
  }
}

}  // namespace weightcast::membership

namespace weightcast {

World join_trainer(const Store& store, const TrainerSeat& seat, const StoreOptions& options) {
  return membership::join_as(store, {std::nullopt, seat.rank, seat.size, seat.engines}, options);
}

World join_engine(const Store& store, const EngineSeat& seat, const StoreOptions& options) {
  return membership::join_as(store, {seat.engine, seat.rank, seat.size}, options);
}

}  // namespace weightcast
