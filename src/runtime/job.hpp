// All that one rank keeps from update to update, grouped by how long it lasts.
#pragma once

#include <atomic>
#include <memory>
#include <optional>
#include <stop_token>

#include "membership/admission.hpp"
#include "receiver/receiver.hpp"
#include "runtime/epoch_state.hpp"
#include "runtime/fleet_changes.hpp"
#include "runtime/pipeline/wire.hpp"
#include "runtime/reports/trace.hpp"
#include "runtime/server_pool.hpp"
#include "sender/committed.hpp"
#include "sender/scanner.hpp"

namespace weightcast::runtime {

/// The trainer's role, which lasts as long as the Broadcaster.
struct Sender {
  Sender(Trainer trainer, int rank) : source(std::move(trainer), rank) {}

  sender::Source source;
  std::unique_ptr<sender::Scanner> scanner;  ///< once the rank has chosen its device
  /// The subset of the last committed update, and a digest of what this rank packed for it.
  std::optional<std::pair<plan::Subset, std::uint64_t>> last_sent;
  sender::Committed committed;
};

/// What an update makes, and `release()` or an abort frees until the next update.
struct Buffers {
  CheckedMutex mutex{"release() cannot be called from a rollout's hook, a layout or a stream"};
  Wire wire;
  std::unique_ptr<GpuPatches> gpu_patches;  ///< with deltas on a GPU
};

/// What only the coordinator's rank has. It is made in the set-up.
struct CoordinatorState {
  CoordinatorState(std::vector<Server> initial, ProgressThread& progress,
                   membership::Admission& admission, Seconds timeout)
      : servers(std::move(initial), progress, timeout), changes(progress, admission, servers) {}

  ServerPool servers;
  FleetChanges changes;
  std::optional<Trace> trace;
};

class Job {
 public:
  /// Joins the job, as in `runtime/join.hpp`. `world` must outlive it.
  Job(World::Backend& world, std::optional<Trainer> trainer, std::optional<Rollout> rollout,
      const Options& options);
  Job(const Job&) = delete;
  Job& operator=(const Job&) = delete;
  ~Job() = default;

  /// An engine gets a new rank when it joins a restarted trainer.
  [[nodiscard]] int rank() const { return rank_; }
  [[nodiscard]] const Options& options() const { return options_; }
  [[nodiscard]] std::optional<int> gpu() const { return options_.gpu; }
  [[nodiscard]] Transport transport() const { return transport_; }

  // These last as long as the job. Each role is null on a rank that does not have it.
  [[nodiscard]] Sender* sender() const { return sender_.get(); }
  [[nodiscard]] receiver::Receiver* receiver() const { return receiver_.get(); }
  [[nodiscard]] device::Device& device() const { return *device_; }
  [[nodiscard]] DigestSums& sums() const { return *sums_; }
  [[nodiscard]] Buffers& buffers() { return buffers_; }

  // These last as long as the trainer does.
  [[nodiscard]] bool has_trainer() const { return progress_ != nullptr; }
  [[nodiscard]] ProgressThread& progress() const { return *progress_; }
  [[nodiscard]] bool is_coordinator() const { return is_coordinator_; }
  /// Returns null unless this is the coordinator's rank and `init_coordinator_state` has run.
  [[nodiscard]] CoordinatorState* coordinator_state() const { return coordinator_state_.get(); }
  void init_coordinator_state();

  // This lasts until the membership changes. A late rank has none until it is admitted.
  [[nodiscard]] bool has_epoch() const { return epoch_ != nullptr; }
  [[nodiscard]] EpochState& epoch() const { return *epoch_; }
  /// The caller holds the buffers' mutex.
  void begin_epoch(membership::View view);

  /// Frees the buffers and any staged copy, between updates.
  void release();
  void leave();

  /// Whether the trainer has gone, and another may come.
  [[nodiscard]] bool lacks_trainer() const;
  /// Waits for the next trainer and joins it. Returns false if `stop` is requested first, or no
  /// trainer can come.
  [[nodiscard]] bool join_next_trainer(const std::stop_token& stop);

 private:
  /// `take_roles` runs once the trainer's manifests are known.
  void join_trainer(const std::function<std::optional<Bytes>()>& offer,
                    const std::function<void(const receiver::Offers&)>& take_roles,
                    std::function<void()> on_wait);
  void take_roles(std::optional<Rollout>& rollout, const receiver::Offers& offers);
  void describe(membership::Member& member) const;
  void stop_waiting();
  void suspend();
  void retire(const std::string& reason);

  World::Backend& world_;
  int rank_;  // changed under the receiver's lock
  Options options_;
  std::atomic<Transport> transport_ = Transport::automatic;
  std::vector<Server> servers_;  // until the set-up
  membership::Admission admission_;
  bool is_coordinator_ = false;
  bool is_over_ = false;

  std::shared_ptr<device::Device> device_;
  std::unique_ptr<DigestSums> sums_;
  std::unique_ptr<Sender> sender_;
  std::unique_ptr<receiver::Receiver> receiver_;
  std::unique_ptr<EpochState> epoch_;
  Buffers buffers_;
  std::unique_ptr<ProgressThread> progress_;
  std::unique_ptr<CoordinatorState> coordinator_state_;
};

}  // namespace weightcast::runtime
