#include "runtime/fleet_changes.hpp"

#include <algorithm>
#include <set>
#include <utility>

#include "base/log.hpp"
#include "base/text.hpp"

namespace weightcast::runtime {
namespace {

std::optional<int> number_of(const membership::View& engine) {
  return engine.members.begin()->second.engine_number;
}

}  // namespace

Fleet FleetChanges::fleet() const {
  return progress_.with_protocol([&](commit::RankProtocol& protocol) {
    Fleet fleet{.version = protocol.coordinator().version()};
    std::set<int> waiting;
    for (const auto& [number, standing] : protocol.coordinator().members().standings()) {
      if (standing.has_departed || leaving_.contains(number)) {
        continue;
      }
      if (standing.is_provisional) {
        waiting.insert(number);
      } else {
        fleet.current.push_back(number);
      }
    }
    for (const auto& [number, late] : late_servers_) {
      if (protocol.join_service()->is_waiting(late.workers)) {
        waiting.insert(number);
      }
    }
    if (!has_servers_ && protocol.join_service() != nullptr) {
      for (const membership::View& engine : protocol.join_service()->waiting_engines()) {
        if (const std::optional<int> number = number_of(engine)) {
          waiting.insert(*number);
        }
      }
    }
    std::erase_if(fleet.current, [&](int number) { return waiting.contains(number); });
    fleet.waiting.assign(waiting.begin(), waiting.end());
    return fleet;
  });
}

void FleetChanges::add_server(Server server) {
  check_hooks(server);
  const std::vector<membership::View> engines = waiting_engines();
  const auto workers = std::ranges::find(engines, std::optional(server.engine), number_of);
  if (workers == engines.end()) {
    throw EngineError(
        -1, text("the workers of ", server.name, " have not all joined as engine ", server.engine,
                 "; have each of them join this elastic World and make its Broadcaster before "
                 "add_server(), or see their logs if they have done so"));
  }
  if (const std::optional<std::string> refusal = try_planning(*workers)) {
    throw PlanError(text(server.name, ": ", *refusal));
  }
  LateServer late{std::make_shared<const Server>(std::move(server)), *workers};
  progress_.with_protocol([&](commit::RankProtocol& /*protocol*/) {
    has_servers_ = true;
    leaving_.emplace(late.server->engine, Leaving::replaced);
    std::swap(late_servers_[late.server->engine], late);  // no hook is destroyed under the lock
  });
}

void FleetChanges::remove_server(int engine) {
  std::ignore = progress_.with_protocol([&](commit::RankProtocol& /*protocol*/) {
    leaving_[engine] = Leaving::removed;
    return late_servers_.extract(engine);
  });
}

void FleetChanges::apply(const commit::Request& request) {
  const auto [is_engaged, has_servers] = progress_.with_protocol([&](commit::RankProtocol& it) {
    return std::pair(it.participant().is_engaged(), has_servers_);
  });
  if (!is_engaged) {
    return;
  }
  const bool admits = request.kind == commit::CallKind::update && !request.subset;
  change_servers(admits);
  if (admits && !has_servers) {
    admit_engines();
  }
}

void FleetChanges::change_servers(bool admits) {
  std::map<int, Leaving> leaving;
  std::map<int, LateServer> late;
  std::vector<std::shared_ptr<const Server>> admitted;
  progress_.with_protocol([&](commit::RankProtocol& protocol) {
    membership::MemberList& members = protocol.coordinator().members();
    leaving.swap(leaving_);
    for (const auto& [number, how] : leaving) {
      if (const std::optional<int> engine = members.view().find_engine(number)) {
        how == Leaving::removed
            ? members.remove(*engine)
            : members.drop(*engine, {Fault::Kind::lost, *engine, "its server has joined again"});
      }
    }
    if (admits) {
      late.swap(late_servers_);
    }
    for (const auto& [number, it] : late) {
      if (protocol.join_service()->take(it.workers)) {
        admission_.admit(members, it.workers);
        protocol.coordinator().name_server(number, it.server->name);
        admitted.push_back(it.server);
      }
    }
  });
  for (const auto& [number, how] : leaving) {
    pool_.forget(number);
  }
  for (std::shared_ptr<const Server>& server : admitted) {
    pool_.add(std::move(server));
  }
}

void FleetChanges::admit_engines() {
  for (const membership::View& engine : waiting_engines()) {
    if (const std::optional<std::string> refusal = try_planning(engine)) {
      log::warn(text("the engine of rank ", engine.ranks().front(), " cannot join: ", *refusal));
      continue;
    }
    progress_.with_protocol([&](commit::RankProtocol& protocol) {
      if (protocol.join_service()->take(engine)) {
        admission_.admit(protocol.coordinator().members(), engine);
      }
    });
  }
}

std::vector<membership::View> FleetChanges::waiting_engines() const {
  return progress_.with_protocol([](commit::RankProtocol& protocol) {
    return protocol.join_service() != nullptr ? protocol.join_service()->waiting_engines()
                                              : std::vector<membership::View>();
  });
}

/// Planning takes long, so it runs outside the lock, while heartbeats go to the ranks that wait.
std::optional<std::string> FleetChanges::try_planning(const membership::View& engine) try {
  const membership::View view = progress_.with_protocol(
      [](commit::RankProtocol& it) { return it.coordinator().members().view(); });
  admission_.check(view, engine);
  return std::nullopt;
} catch (const std::exception& error) {
  progress_.with_protocol([&](commit::RankProtocol& protocol) {
    if (protocol.join_service()->take(engine)) {
      protocol.coordinator().members().evict(
          engine.ranks(), {Fault::Kind::plan, engine.ranks().front(), error.what()});
      protocol.coordinator().send_evictions();
    }
  });
  return error.what();
}

}  // namespace weightcast::runtime
