// All that one rank keeps from update to update.
#pragma once

#include <atomic>
#include <memory>
#include <optional>
#include <stop_token>

#include "commit/participant.hpp"
#include "receiver/engine.hpp"
#include "receiver/sleep_controller.hpp"
#include "receiver/target.hpp"
#include "runtime/epoch_state.hpp"
#include "runtime/pipeline/wire.hpp"
#include "runtime/reports/trace.hpp"
#include "sender/scanner.hpp"
#include "sender/source.hpp"
#include "world/backend.hpp"

namespace weightcast::runtime {

class Job {
 public:
  /// Meets the other ranks, as in `update/meeting/meeting.hpp`. `backend` must outlive it.
  Job(World::Backend& backend, std::optional<Trainer> trainer, std::optional<Rollout> rollout,
      const Options& options);
  Job(const Job&) = delete;
  Job& operator=(const Job&) = delete;
  ~Job();

  /// Frees the wire, the workbench and the twins between updates.
  void release();
  void leave();

  /// Whether the trainer has gone, and another may come.
  [[nodiscard]] bool lacks_trainer() const;
  /// Waits for that one and meets it. Returns false if `stop` is requested first, or none can come.
  [[nodiscard]] bool meet_next_trainer(const std::stop_token& stop);
  /// Whether this rank is the one to admit late engines.
  [[nodiscard]] bool keeps_door() const;

  [[nodiscard]] const Options& options() const { return options_; }
  [[nodiscard]] const std::function<void()>& on_wait() const { return options_.on_wait; }
  [[nodiscard]] const plan::Roster& roster() const { return epoch->roster; }
  [[nodiscard]] std::optional<int> gpu() const { return options_.gpu; }

  World::Backend& world;
  int rank;  ///< changes with the trainer, under the sleeper's lock
  std::atomic<Transport> transport = Transport::automatic;
  std::shared_ptr<device::Device> device;

  // Those of the roles that this rank has.
  std::unique_ptr<sender::Source> source;
  std::unique_ptr<sender::Scanner> scanner;
  std::unique_ptr<receiver::Target> target;
  std::unique_ptr<receiver::Engine> engine;
  std::unique_ptr<receiver::SleepController> sleep_controller;
  std::optional<int> engine_number;

  std::unique_ptr<DigestSums> sums;
  /// The subset of the last committed update, and a digest of what this rank packed for it.
  std::optional<std::pair<plan::Subset, std::uint64_t>> last_sent;
  std::optional<Trace> trace;  ///< on the coordinator's rank

  // These last as long as the trainer does, and are empty between trainers.
  std::unique_ptr<control::Channel> channel;
  std::unique_ptr<commit::Participant> participant;
  Directory directory;

  std::unique_ptr<EpochState> epoch;  ///< null on a late rank until it is admitted
  Wire wire;  ///< empty after an abort or a release, until the next update reconnects
  HostScratch::Memory scratch_memory;  ///< for deltas, under `wire_mutex`
  CheckedMutex wire_mutex{"release() cannot be called from a rollout's hook, a layout or a stream"};

 private:
  void take_rollout(std::optional<Rollout>& rollout, const std::vector<Replicas>& trainers);
  void check_configs(const std::vector<Replicas>& trainers) const;
  void avoid_rounding(const std::vector<Replicas>& trainers) const;
  void forget_trainer();
  void say_farewell(bool on_purpose);
  void stop_waiting();
  void retire(const std::string& reason);

  Options options_;
  std::function<void(const std::string&)> check_config_;
  bool is_over_ = false;
};

}  // namespace weightcast::runtime
