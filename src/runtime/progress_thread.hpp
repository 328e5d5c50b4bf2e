// The thread that talks to other ranks for the length of one update. It keeps heartbeats going and
// buckets moving while the caller's thread is in a hook, a layout or a copy. It makes no CUDA call,
// since any of those can block until a kernel that waits for a lost peer has been aborted.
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

#include "base/backoff.hpp"
#include "base/interrupt_check.hpp"
#include "commit/participant.hpp"
#include "control/channel.hpp"
#include "device/wait.hpp"
#include "runtime/pipeline/wire.hpp"

namespace weightcast::runtime {

/// The update has ended or starts over, so the phase in hand is pointless. The next instructions
/// say why.
struct Interrupted : std::exception {};

/// Sends the member's outbox, and gives it a moment to leave. Never throws.
void dispatch(commit::Participant& participant, control::Channel& channel) noexcept;

/// While it lives, it alone touches the member and the channel. Its methods are for the caller's
/// thread, whose every wait ends when the protocol's deadline does.
class ProgressThread {
 public:
  ProgressThread(commit::Participant& participant, control::Channel& channel,
                 InterruptCheck interrupts);

  /// Gives nothing if, between updates, `stop` is requested or the trainer has left.
  [[nodiscard]] std::optional<commit::Instruction> next(const std::stop_token& stop = {});
  void answer(commit::Answer answer);
  /// Has the update ended at once, with the exception being handled. Says whether there is one.
  bool withdraw();

  /// Throws Interrupted once there is an outcome, or the connection's Failure.
  void check();
  /// Polls until `done`, checking as it goes.
  void await(const std::function<bool()>& done);
  [[nodiscard]] Wait waiter() { return std::bind_front(&ProgressThread::await, this); }
  /// Tells the coordinator that this rank is getting on with its work.
  void note_progress();

  /// Takes over `wire` until `set_down`, and aborts it if the update strands it.
  void carry(Wire& wire, commit::Phase phase);
  void set_down();
  /// Empties `wire` at once. The abort may be slow, and goes on until the courier is destroyed.
  void abort(Wire& wire);
  void post(transport::Round round);
  [[nodiscard]] std::size_t completed_rounds();
  /// Whether the connection is established, and every posted round has completed.
  [[nodiscard]] bool wire_is_idle();
  /// Waits a little, or until more than `completed` rounds have completed.
  void pause(const Backoff& backoff, std::size_t completed, bool awaits_local_peer);
  /// How long the caller has spent in `pause`.
  [[nodiscard]] Clock::duration time_starved() const { return time_starved_; }

 private:
  /// Between updates, what `on_wait` throws comes out of this. During one, it withdraws the rank.
  void look_out();
  void run(const std::stop_token& stop);
  bool exchange_messages();
  void hear(const control::Envelope& envelope);
  bool move_rounds();
  [[nodiscard]] bool has_wire_work() const;

  commit::Participant& participant_;
  control::Channel& channel_;
  InterruptCheck interrupts_;
  Clock::duration time_starved_{};

  std::mutex carrying_;  // held while the courier's thread uses the wire, and taken first
  std::mutex mutex_;     // for the member and what follows; never held in a call to the network
  std::condition_variable_any for_caller_;
  std::condition_variable for_courier_;
  bool poked_ = false;
  bool caught_up_ = false;  // the channel has been found empty
  bool over_ = false;       // the outcome has come, though the caller may have taken it
  Wire* wire_ = nullptr;
  commit::Phase phase_ = commit::Phase::transfer;  // for which it has the wire
  bool established_ = false;
  std::vector<transport::Round> queued_;
  std::size_t posted_ = 0;
  std::size_t completed_ = 0;
  std::exception_ptr wire_failure_;
  std::vector<std::jthread> aborts_;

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
