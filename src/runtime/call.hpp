// A trainer rank's call, and what becomes of its source while the update runs.
#pragma once

#include <exception>
#include <functional>
#include <memory>

#include "runtime/job.hpp"
#include "runtime/progress_thread.hpp"
#include "sender/snapshot.hpp"

namespace weightcast::runtime {

class Call {
 public:
  /// `work` is that of `together()`. `job` must outlive this.
  Call(Job& job, commit::Request request, std::function<void()> work = {});
  Call(const Call&) = delete;
  Call& operator=(const Call&) = delete;
  ~Call() { forget_source(); }

  [[nodiscard]] const commit::Request& request() const { return request_; }

  /// Runs the trainer's hooks and takes the snapshot on this thread, for an update that continues
  /// on another. `prepare` rethrows any exception, which thereby reaches every rank. `free_source`
  /// runs, perhaps twice, if the shards are no longer needed before the update ends.
  void take_head_start(std::function<void()> free_source);

  /// Throws PlanError if the coordinator has announced another call.
  void check_agreement(const commit::Request& announced) const;
  /// Returns once the source can be read. An update that starts over calls it again.
  void prepare(const commit::Request& announced, ProgressThread& progress);
  /// Returns a snapshot for this plan, taking one if necessary, and throws WeightsError for bad
  /// values in it. A stream's snapshot is filled as the stream is read.
  sender::Snapshot& take_snapshot(const plan::RankSchedule& schedule, ProgressThread& progress);
  /// Reads a stream's first wave, once in each run.
  void read_ahead(const plan::RankSchedule& schedule, ProgressThread& progress);
  /// After the transfer, throws WeightsError unless what was sent is what the snapshot shows.
  void confirm(std::uint64_t packed, ProgressThread& progress);
  void free_source() const { free_source_(); }
  void wind_up(const commit::Outcome& outcome);

 private:
  /// Keeps the first failure of any step for `prepare` to throw.
  void defer_failure(const std::function<void()>& step);
  void await_source();
  void begin_source();
  void begin_snapshot();
  void forget_source();
  [[nodiscard]] device::Await await_own_gpu() const;
  [[nodiscard]] bool others_read_on(const commit::Outcome& outcome) const;

  Job& job_;
  commit::Request request_;
  std::function<void()> work_;
  std::function<void()> free_source_ = [] {};
  bool is_check_ = false;  // of the announced call, which the other ranks follow
  bool has_awaited_ = false;
  bool has_begun_ = false;
  bool has_read_ahead_ = false;
  bool overlaps_trainer_ = false;  // if set, the trainer may change its weights at any time
  std::exception_ptr failure_;
  // These two are set from `begin_source` until `forget_source`.
  std::shared_ptr<device::Event> source_written_;
  std::unique_ptr<sender::Snapshot> snapshot_;
};

}  // namespace weightcast::runtime
