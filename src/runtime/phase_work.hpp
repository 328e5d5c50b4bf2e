// What one rank does in each phase of one attempt.
#pragma once

#include <memory>
#include <mutex>
#include <optional>

#include "plan/verify_plan.hpp"
#include "runtime/call.hpp"
#include "runtime/pipeline/transfer.hpp"

namespace weightcast::runtime {

class PhaseWork {
 public:
  /// `call` is null on a rank that does not train, and in the set-up.
  PhaseWork(Job& job, Call* call);

  /// Throws Interrupted if the attempt has moved on. Any other exception makes the rank answer no.
  [[nodiscard]] commit::Reply carry_out(const commit::Order& order);
  /// Leaves the rank in the state that the outcome calls for. A hook that fails adds to its fault.
  void wind_up(commit::Outcome& outcome);

  [[nodiscard]] const commit::Request& request() const { return request_; }
  [[nodiscard]] std::int64_t buckets() const {
    return schedule_ != nullptr ? schedule_->buckets : 0;
  }
  [[nodiscard]] std::vector<commit::Span> take_spans() { return timeline_.take(); }

 private:
  commit::Prepared run(const commit::Prepare& order);
  commit::Comparisons run(const commit::Read& order);
  commit::Done run(const commit::PauseServers& order);
  commit::Reply run(const commit::PrepareWorkers& order);
  commit::Exchanged run(const commit::Exchange& order);
  commit::Done run(const commit::Connect& order);
  commit::Held run(const commit::Hold& order);
  commit::Done run(const commit::Pause& order);
  commit::Done run(const commit::Handshake& order);
  commit::Transferred run(const commit::Transfer& order);
  commit::RankStats run(const commit::Resume& order);
  commit::Done run(const commit::Compare& order);
  commit::Done run(const commit::FinishServers& order);
  commit::Done run(const commit::ResumeServers& order);
  commit::Done run(const commit::RecoverServers& order);

  [[nodiscard]] bool is(commit::CallKind kind) const { return request_.kind == kind; }
  [[nodiscard]] ServerPool& servers() const { return job_.coordinator_state()->servers; }
  void adopt(const Bytes& view);
  /// Returns the epoch's omission if this attempt is a full update and not a catch-up, and else
  /// null.
  [[nodiscard]] const plan::Omission* omission() const;
  [[nodiscard]] const plan::Subset& subset() const {
    return omits_ ? omission()->sent : request_.subset;
  }
  /// Whether, for all that this rank knows, engines hold the untrained tensors as they are now.
  [[nodiscard]] bool may_omit();
  void take_snapshot();
  [[nodiscard]] commit::Prepared plan();
  [[nodiscard]] commit::Prepared prepare_update();
  [[nodiscard]] commit::DeltaOffer offer_deltas();
  /// Returns whether this rank has sent other bytes than in the update before.
  bool commit_source();
  void install();
  void settle_engine(commit::RecoveryAction recovery, const std::string& reason);
  void close_gate();
  [[nodiscard]] std::shared_ptr<void> choose_stream() const;
  void await_stream();

  Job& job_;
  ProgressThread& progress_;
  receiver::Receiver* receiver_;
  Call* call_;
  Mode mode_;
  commit::Request request_;
  commit::Stamp stamp_;
  Timeline timeline_;
  // Both are taken in `prepare`, the first only on a rank with an engine.
  std::unique_lock<CheckedMutex> awake_;
  std::unique_lock<CheckedMutex> buffers_lock_;

  // These outlast a start-over.
  std::optional<Clock::time_point> held_since_;
  bool is_closed_ = false;

  std::optional<plan::VerifyPlan> verify_plan_;
  bool omits_ = false;  // whether this update omits the untrained tensors
  const plan::RankSchedule* schedule_ = nullptr;
  std::optional<plan::RankSchedule> catch_up_schedule_;  // the epoch's, with further probes
  sender::Snapshot* snapshot_ = nullptr;                 // owned by the call
  std::vector<plan::Write> writes_;
  std::unique_ptr<SlotLeases> leases_;
  TransferResult transferred_;
  bool has_resumed_ = false;
};

}  // namespace weightcast::runtime
