#include "world/store_world.hpp"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <climits>
#include <stop_token>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>

#include "base/detachable_thread.hpp"
#include "base/interrupt_check.hpp"
#include "base/options.hpp"
#include "base/text.hpp"
#include "transport/among.hpp"
#include "transport/torch.hpp"
#include "world/attendance.hpp"
#include "world/socket.hpp"

namespace weightcast {
namespace {

class StoreBackend final : public World::Backend {
 public:
  StoreBackend(const Store& store, const world::Applicant& self, const StoreOptions& options)
      : group_{.clients = control::Clients(store),
               .name = options.name,
               .make_backend =
                   options.backend ? options.backend : transport::gloo_factory(options.address),
               .device = options.backend_device.is_cpu() ? std::nullopt
                                                         : std::optional(options.backend_device)},
        attendance_(group_.clients, options.name,
                    {.self = self,
                     .timeout = options.join_timeout,
                     .on_wait = options.on_wait,
                     .is_elastic = options.elastic}) {}

  [[nodiscard]] int rank() const override { return attendance_.rank(); }
  [[nodiscard]] int size() const override { return attendance_.size(); }
  [[nodiscard]] std::string host() const override { return attendance_.self().host; }
  [[nodiscard]] std::optional<int> engine() const override {
    return attendance_.self().seat.engine;
  }

  std::unique_ptr<control::Channel> open_channel() override { return attendance_.open_channel(); }
  // The addresses are checked only here, since NCCL has no use for them.
  std::unique_ptr<transport::Connector> host_connector(const std::vector<int>& members) override {
    if (const auto obstacle = obstacle_to_connecting(attendance_.known_among(members))) {
      throw UsageError(*obstacle);
    }
    return transport::connector_among(members, rank(), [&](int number, int count) {
      transport::TorchGroup group = group_;
      group.rank = number;
      group.size = count;
      group.world_ranks = members;
      return transport::torch_connector(std::move(group));
    });
  }
  [[nodiscard]] Transport host_transport() const override { return Transport::torch; }

  [[nodiscard]] world::Door* door() override {
    return attendance_.is_elastic() ? &attendance_ : nullptr;
  }

 private:
  transport::TorchGroup group_;
  world::Attendance attendance_;
};

std::string this_host() {
  std::array<char, HOST_NAME_MAX + 1> name{};
  gethostname(name.data(), name.size() - 1);
  return name.data();
}

void check_timeout(Seconds timeout) {
  if (!is_valid_timeout(timeout)) {
    throw UsageError(
        text("join_timeout is ", timeout.count(), " s; it must be from 1 ms to 30 days"));
  }
}

/// Runs `make` as an errand, which is asked to stop if this gives up. Null if time runs out.
Store await_store(const std::function<Store(std::stop_token)>& make, const StoreOptions& options) {
  const Clock::time_point deadline = deadline_in(options.join_timeout);
  const auto store = std::make_shared<Store>();
  const std::shared_ptr<std::stop_source> stop(new std::stop_source, [](std::stop_source* source) {
    source->request_stop();
    delete source;
  });
  const DetachableThread errand([store, make, token = stop->get_token()] {
    try {
      *store = make(token);
    } catch (const std::exception& error) {
      throw TransportError(-1, text("the store failed: ", control::reason_for(error)));
    }
  });
  for (InterruptCheck interrupts(options.on_wait); Clock::now() < deadline; interrupts.look()) {
    if (errand.finish_by(std::min(deadline, Clock::now() + InterruptCheck::kInterval))) {
      return *store;
    }
  }
  return {};
}

}  // namespace

std::shared_ptr<World::Backend> world::store_backend(const Store& store, const Seat& seat,
                                                     const StoreOptions& options,
                                                     const std::string& host) {
  if (!store) {
    throw UsageError("the store is null; get one from host_store() or connect_store()");
  }
  if (const std::optional<std::string> flaw = seat.flaw()) {
    throw UsageError(*flaw);
  }
  check_timeout(options.join_timeout);
  if (!options.backend && !options.backend_device.is_cpu()) {
    throw UsageError(text("backend_device is ", options.backend_device,
                          ", but Gloo takes host memory; give a backend too"));
  }
  const bool is_local = !options.backend && Socket::bind(options.address, 0).is_local();

  return outside_update(-1, text(seat.name(), " could not join"), [&] {
    return std::make_shared<StoreBackend>(
        store, Applicant{.seat = seat, .host = host, .is_local = is_local}, options);
  });
}

World join_trainer(const Store& store, const TrainerSeat& seat, const StoreOptions& options) {
  return World(world::store_backend(store, {std::nullopt, seat.rank, seat.size, seat.engines},
                                    options, this_host()));
}

World join_engine(const Store& store, const EngineSeat& seat, const StoreOptions& options) {
  return World(
      world::store_backend(store, {seat.engine, seat.rank, seat.size}, options, this_host()));
}

HostedStore host_store(const std::string& address, std::uint16_t port) {
  world::Socket socket = world::Socket::bind(address, port);
  const c10d::TCPStoreOptions settings{.port = socket.port(),
                                       .isServer = true,
                                       .waitWorkers = false,
                                       .masterListenFd = socket.release()};
  // Made by an errand, so that the server's thread blocks SIGPIPE.
  const auto serve = [address, settings](const std::stop_token& /*stop*/) -> Store {
    return c10::make_intrusive<c10d::TCPStore>(address, settings);
  };
  Store store = await_store(serve, {.join_timeout = settings.timeout});
  if (!store) {
    throw TransportError(-1, text("cannot reach the new store at '", address, "', port ",
                                  settings.port, "; check this host's firewall"));
  }
  return {std::move(store), settings.port};
}

Store connect_store(const std::string& address, std::uint16_t port, const StoreOptions& options) {
  check_timeout(options.join_timeout);
  if (port == 0) {
    throw UsageError("the store's port is 0; give the one that host_store() returned");
  }
  // A TCPStore would wait by itself, but for ever longer between tries, and could not be stopped.
  const auto connect = [address, port](const std::stop_token& stop) -> Store {
    for (const Backoff backoff(InterruptCheck::kInterval); !stop.stop_requested();
         backoff.pause()) {
      if (world::Socket::answers(address, port)) {
        return c10::make_intrusive<c10d::TCPStore>(
            address, c10d::TCPStoreOptions{.port = port, .waitWorkers = false});
      }
    }
    return {};
  };
  Store store = await_store(connect, options);
  if (!store) {
    throw LostRankError(-1,
                        text("no store answered at '", address, "', port ", port, ", within ",
                             options.join_timeout.count(),
                             " s; check that its host has started, and listens on that address"));
  }
  return store;
}

}  // namespace weightcast
