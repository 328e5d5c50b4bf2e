// Admits late engines and removes servers, on the coordinator's rank and between attempts.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>

#include "membership/admission.hpp"
#include "runtime/server_pool.hpp"
#include "weightcast/broadcaster.hpp"

namespace weightcast::runtime {

class FleetChanges {
 public:
  /// All three must outlive it.
  FleetChanges(ProgressThread& progress, membership::Admission& admission, ServerPool& pool)
      : progress_(progress), admission_(admission), pool_(pool), has_servers_(!pool.empty()) {}

  // Any thread may call these three, which are as in Broadcaster.
  [[nodiscard]] Fleet fleet() const;
  void add_server(Server server);
  void remove_server(int engine);

  /// Call this before the request is announced. For a full update, it admits each waiting engine or
  /// tells it why not. The other ranks are not told of an engine that is refused.
  void apply(const commit::Request& request);

 private:
  /// Why an engine leaves before the next call. A report names only one that was replaced.
  enum class Leaving : std::uint8_t { removed, replaced };

  struct LateServer {
    std::shared_ptr<const Server> server;
    membership::View workers;
  };

  void change_servers(bool admits);
  void admit_engines();
  [[nodiscard]] std::vector<membership::View> waiting_engines() const;
  /// Plans for the engine. If that fails, it evicts the engine, and gives the reason.
  [[nodiscard]] std::optional<std::string> try_planning(const membership::View& engine);

  ProgressThread& progress_;
  membership::Admission& admission_;
  ServerPool& pool_;
  // The protocol's lock guards these, so that `fleet` never misses an engine that is being
  // admitted.
  bool has_servers_;
  std::map<int, LateServer> late_servers_;  // by number, as is the next
  std::map<int, Leaving> leaving_;
};

}  // namespace weightcast::runtime
