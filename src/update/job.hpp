// All that one rank keeps from update to update.
#pragma once

#include <map>
#include <memory>
#include <optional>

#include "plan/itinerary.hpp"
#include "protocol/hello.hpp"
#include "protocol/member.hpp"
#include "update/assembly.hpp"
#include "update/engine.hpp"
#include "update/neighbours.hpp"
#include "update/sleeper.hpp"
#include "update/source.hpp"
#include "update/target.hpp"
#include "update/wire.hpp"
#include "world/backend.hpp"

namespace weightcast::update {

class Job {
 public:
  /// Meets the other ranks, plans a full update and connects. It throws on every rank or on none.
  Job(World::Backend& world, std::optional<Trainer> trainer, std::optional<Rollout> rollout,
      const Options& options);
  Job(const Job&) = delete;
  Job& operator=(const Job&) = delete;
  ~Job();

  /// Plans a subset when it first comes. The result is good until the next call.
  [[nodiscard]] const plan::Itinerary& itinerary(const plan::Subset& subset);
  /// Makes sure that the wire has a ring large enough.
  void reserve_ring(const plan::Itinerary& itinerary);
  /// Frees the wire between updates.
  void release();

  [[nodiscard]] const std::function<void()>& on_wait() const { return options_.on_wait; }
  [[nodiscard]] const plan::Roster& roster() const { return roster_; }
  [[nodiscard]] std::optional<int> gpu() const { return options_.gpu; }

  int rank;
  Transport transport = Transport::automatic;
  std::shared_ptr<device::Device> device;

  // Those of the roles that this rank has.
  std::unique_ptr<Source> source;
  std::unique_ptr<Target> target;
  std::unique_ptr<Engine> engine;
  std::unique_ptr<Sleeper> sleeper;

  std::unique_ptr<DigestSums> sums;
  /// The subset of the last committed update, and a digest of what this rank packed for it.
  std::optional<std::pair<plan::Subset, std::uint64_t>> last_sent;

  std::unique_ptr<control::Channel> channel;
  std::unique_ptr<protocol::Member> member;
  std::unique_ptr<transport::Connector> connector;
  std::unique_ptr<Neighbours> neighbours;
  Wire wire;  ///< empty after an abort or a release, until the next update reconnects
  Exclusion wire_mutex{"release() cannot be called from a rollout's hook, a layout or a stream"};

 private:
  void take_rollout(std::optional<Rollout>& rollout, const std::vector<Replicas>& trainers);
  [[nodiscard]] std::vector<protocol::Hello> meet(const World::Backend& world,
                                                  std::optional<int> engine_number,
                                                  Assembly& assembly) const;
  [[nodiscard]] std::unique_ptr<transport::Connector> make_connector(World::Backend& world) const;
  void connect(World::Backend& world, Assembly& assembly);

  Options options_;
  plan::Roster roster_;
  std::map<plan::Subset, plan::Itinerary> itineraries_;
};

}  // namespace weightcast::update
