// Starts a TCPStore, or connects to one.
#include "weightcast/store.hpp"

#include <algorithm>
#include <stop_token>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>

#include "base/detachable_thread.hpp"
#include "base/interrupt_check.hpp"
#include "base/options.hpp"
#include "base/text.hpp"
#include "control/socket.hpp"
#include "transport/c10d_error.hpp"

namespace weightcast {
namespace {

/// Runs `make` on a thread, and asks that thread to stop if the wait ends early. Returns null if
/// time runs out.
Store await_store(const std::function<Store(std::stop_token)>& make, const StoreOptions& options) {
  const Clock::time_point deadline = deadline_in(options.join_timeout);
  const auto store = std::make_shared<Store>();
  const std::shared_ptr<std::stop_source> stop(new std::stop_source, [](std::stop_source* source) {
    source->request_stop();
    delete source;
  });
  const DetachableThread thread([store, make, token = stop->get_token()] {
    try {
      *store = make(token);
    } catch (const std::exception& error) {
      throw TransportError(-1, text("the store failed: ", transport::reason_for(error)));
    }
  });
  for (InterruptCheck interrupts(options.on_wait); Clock::now() < deadline; interrupts.run()) {
    if (thread.finish_by(std::min(deadline, Clock::now() + InterruptCheck::kInterval))) {
      return *store;
    }
  }
  return {};
}

}  // namespace

HostedStore host_store(const std::string& address, std::uint16_t port) {
  control::Socket socket = control::Socket::listen({address, port});
  control::raise_descriptor_limit();  // the store needs a descriptor for each process
  const c10d::TCPStoreOptions settings{.port = socket.local_address().port,
                                       .isServer = true,
                                       .waitWorkers = false,
                                       .masterListenFd = socket.release()};
  // It is made on a DetachableThread, so that the server's thread blocks SIGPIPE.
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
  check_join_timeout(options.join_timeout);
  if (port == 0) {
    throw UsageError("the store's port is 0; give the one that host_store() returned");
  }
  // A TCPStore retries by itself, but at ever longer intervals, and it cannot be interrupted.
  const auto connect = [address, port](const std::stop_token& stop) -> Store {
    for (const Backoff backoff(InterruptCheck::kInterval); !stop.stop_requested();
         backoff.pause()) {
      if (control::Socket::reach({address, port})) {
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
