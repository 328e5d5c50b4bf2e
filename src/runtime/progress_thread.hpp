// The thread that talks to other ranks. It keeps heartbeats going and buckets moving while the
// caller's thread is in a hook, a layout or a copy. It makes no CUDA call, since any of those can
// block until a kernel that waits for a lost peer has been aborted.
#pragma once

#include <condition_variable>
#include <cstddef>
#include <exception>
#include <functional>
#include <mutex>
#include <optional>
#include <stop_token>
#include <thread>
#include <vector>

#include "base/interrupt_check.hpp"
#include "commit/rank_protocol.hpp"
#include "device/wait.hpp"
#include "runtime/lease.hpp"
#include "runtime/pipeline/wire.hpp"
#include "runtime/wait_timer.hpp"

namespace weightcast::runtime {

/// The update has ended or starts over, so the present phase is pointless. The next instructions
/// say why.
struct Interrupted : std::exception {};

/// What the caller is waiting for. If the update stalls, a rank that waits for others is not
/// blamed.
enum class Awaited : std::uint8_t {
  completion,  ///< only a round's completion, so the caller need not poll
  wire,        ///< the wire or a kernel
  local_peer,
  own_gpu,
};

/// The thread lives for as long as the rank is in one trainer's job. The public methods are for the
/// caller's thread. During an attempt, each of their waits ends at the protocol's deadline.
class ProgressThread {
 public:
  /// Marks one call into the library. A channel that needs polling is polled only during an
  /// activity.
  class Activity {
   public:
    Activity(ProgressThread& thread, std::function<void()> on_wait);
    Activity(const Activity&) = delete;
    Activity& operator=(const Activity&) = delete;
    /// Gives the last messages a second to leave, and waits for any aborts.
    ~Activity();

   private:
    ProgressThread& thread_;
  };

  ProgressThread(std::unique_ptr<control::Channel> channel, commit::Rules rules, int rank,
                 membership::JoinService::Config join);
  ProgressThread(const ProgressThread&) = delete;
  ProgressThread& operator=(const ProgressThread&) = delete;
  /// Tells the other ranks that this one has closed, unless it has left.
  ~ProgressThread();

  /// Runs `work(RankProtocol&)` under the thread's lock, and has the thread send what it produced.
  auto with_protocol(const auto& work) {
    const std::scoped_lock lock(mutex_);
    poke();
    return work(protocol_);
  }
  void hold_lease(Lease lease);
  void leave(bool on_purpose);

  /// Gives nothing at the deadline, and throws what `on_wait` throws.
  [[nodiscard]] std::optional<membership::Message> next_join_message(Clock::time_point deadline);
  /// Gives nothing if, between attempts, `stop` is requested or the trainer has left. Between
  /// attempts it also runs `on_lease_change` when the rank becomes isolated, or ceases to be.
  [[nodiscard]] std::optional<commit::Instruction> next(
      const std::stop_token& stop = {}, const std::function<void()>& on_lease_change = {});
  void answer(commit::Answer answer);
  /// Aborts the attempt with the current exception. Returns false if no attempt is running.
  bool abort_attempt();

  /// Throws Interrupted once there is an outcome, or the connection's Failure.
  void check();
  /// Polls until `done`, checking as it goes.
  void await(const std::function<bool()>& done);
  [[nodiscard]] Wait waiter() { return std::bind_front(&ProgressThread::await, this); }
  /// Tells the coordinator that this rank is getting on with its work.
  void note_progress();

  /// Drives `wire` until `release_wire`, and aborts it if the attempt ends or starts over
  /// meanwhile.
  void drive(Wire& wire, commit::Phase phase);
  void release_wire();
  /// Empties `wire` at once. The abort may be slow, and goes on until the activity ends.
  void abort(Wire& wire);
  void post(transport::Round round);
  [[nodiscard]] std::size_t completed_rounds();
  /// Whether the connection is established, and every posted round has completed.
  [[nodiscard]] bool wire_is_idle();
  /// Waits a little, or until more than `completed` rounds have completed.
  void pause(const Backoff& backoff, std::size_t completed, Awaited awaited);
  /// Says that the caller's stream waits for that many rounds. Until they have completed, any CUDA
  /// call of the caller's may be waiting for a peer.
  void note_stream_wait(std::size_t rounds);
  /// How long the caller, in `pause`, or its stream has waited for anything but its own GPU.
  [[nodiscard]] Clock::duration time_waited();

 private:
  /// Runs `on_wait`. Between attempts, its exception propagates. During an attempt, its exception
  /// aborts the attempt.
  void check_interrupts();

  // The mutex is held for these.
  void poke();
  void set_starved(bool is_caller_starved);
  void set_waiting(bool is_caller_waiting);
  [[nodiscard]] bool has_wire_work() const;
  [[nodiscard]] bool is_stranded();
  void nap(std::unique_lock<std::mutex>& lock, const Backoff& busy, const Backoff& idle);

  // On the thread.
  void run(const std::stop_token& stop);
  /// Sleeps until the transport has work. Returns false if the transport cannot wait for that.
  bool await_wire();
  bool exchange_messages();
  bool send_outbox();
  void flush();
  void check_lease();
  bool move_rounds();

  // For the caller's thread alone.
  InterruptCheck interrupts_;

  std::mutex driving_;  // held while the thread uses the wire, and taken first
  std::mutex mutex_;    // for the protocol and what follows; never held in a call to the channel
  std::condition_variable_any for_caller_;
  std::condition_variable for_thread_;
  commit::RankProtocol protocol_;
  commit::Participant& participant_ = protocol_.participant();
  bool is_poked_ = false;
  bool is_active_ = false;
  bool is_flushed_ = true;     // since the last activity
  bool is_caught_up_ = false;  // the channel has been found empty in this activity
  bool is_over_ = false;       // the caller has taken this activity's final outcome
  LeaseMonitor lease_;
  Wire* wire_ = nullptr;
  commit::Phase phase_ = commit::Phase::transfer;  // for which the thread has the wire
  bool is_established_ = false;
  std::vector<transport::Round> queued_;
  std::size_t posted_ = 0;
  std::size_t completed_ = 0;
  std::size_t stream_wait_ = 0;
  bool is_caller_starved_ = false;
  bool is_caller_waiting_ = false;
  WaitTimer wait_timer_;
  std::exception_ptr wire_failure_;
  std::vector<std::jthread> aborts_;

  // For the thread alone.
  bool is_broken_ = false;
  std::unique_ptr<control::Channel> channel_;
  bool is_polled_;

  std::jthread thread_;  // last, so that it is joined first
};

/// For long work to call now and then. It throws as `ProgressThread::check` does.
[[nodiscard]] inline std::function<void()> progress_of(ProgressThread& progress) {
  return [&progress] {
    progress.check();
    progress.note_progress();
  };
}

}  // namespace weightcast::runtime
