#include "runtime/progress_thread.hpp"

#include <memory>
#include <utility>

#include "base/failure.hpp"
#include "base/log.hpp"
#include "base/text.hpp"
#include "control/all_gather.hpp"

namespace weightcast::runtime {
namespace {

using namespace std::chrono_literals;

// MPI moves bytes only while it is polled.
constexpr auto kLongestNapInTransfer = 100us;
// The last words of an update are small, so only a lost peer can hold them up.
constexpr Seconds kFlushPatience = 1s;

void send(const commit::Letter& letter, commit::JobId job, control::Channel& channel) {
  channel.send(letter.to, commit::seal(job, letter.message));
  if (std::holds_alternative<commit::Evict>(letter.message)) {
    channel.write_off(letter.to);
  }
}

}  // namespace

void dispatch(commit::Participant& participant, control::Channel& channel) noexcept {
  const auto attempt = [](const auto& action) {
    try {
      action();
    } catch (const std::exception& error) {
      log::warn(error.what());  // whoever misses the message has a deadline
    }
  };
  for (const commit::Letter& letter : participant.take_outbox()) {
    attempt([&] { send(letter, participant.rules().job, channel); });
  }
  attempt([&] { control::flush(channel, kFlushPatience); });
}

ProgressThread::ProgressThread(commit::Participant& participant, control::Channel& channel,
                               InterruptCheck interrupts)
    : participant_(participant),
      channel_(channel),
      interrupts_(std::move(interrupts)),
      thread_([this](const std::stop_token& stop) { run(stop); }) {}

std::optional<commit::Instruction> ProgressThread::next(const std::stop_token& stop) {
  std::unique_lock lock(mutex_);
  const auto has_news = [&] { return participant_.has_instruction() || participant_.orphaned(); };
  // A caller that only polls must still get what is waiting in the channel.
  for_caller_.wait(lock, [&] { return caught_up_ || has_news(); });
  while (!for_caller_.wait_for(lock, stop, InterruptCheck::kInterval, has_news) &&
         !stop.stop_requested()) {
    lock.unlock();
    look_out();
    lock.lock();
  }
  return participant_.next_instruction();
}

void ProgressThread::answer(commit::Answer answer) {
  const std::scoped_lock lock(mutex_);
  participant_.answer(std::move(answer));
  poked_ = true;
  for_courier_.notify_one();
}

bool ProgressThread::withdraw() {
  const std::scoped_lock lock(mutex_);
  participant_.withdraw(commit::current_fault(participant_.rank(), "waiting"), Clock::now());
  poked_ = true;
  for_courier_.notify_one();
  return participant_.engaged() || over_;
}

void ProgressThread::look_out() {
  try {
    interrupts_.look();
  } catch (const HookError&) {
    if (!withdraw()) {
      throw;
    }
    interrupts_ = InterruptCheck();
  }
}

void ProgressThread::check() {
  look_out();
  const std::scoped_lock lock(mutex_);
  if (over_ || participant_.is_cut_short()) {
    throw Interrupted();
  }
  if (wire_failure_) {
    std::rethrow_exception(wire_failure_);
  }
}

void ProgressThread::await(const std::function<bool()>& done) {
  const Backoff backoff;
  for (check(); !done(); check()) {
    backoff.pause();
  }
}

void ProgressThread::note_progress() {
  const std::scoped_lock lock(mutex_);
  participant_.note_progress();
  participant_.set_starved(false);
}

void ProgressThread::carry(Wire& wire, commit::Phase phase) {
  const std::scoped_lock lock(mutex_);
  wire_ = &wire;
  phase_ = phase;
  poked_ = true;
  for_courier_.notify_one();
}

void ProgressThread::set_down() {
  const std::scoped_lock carrying(carrying_);
  const std::scoped_lock lock(mutex_);
  wire_ = nullptr;
  established_ = false;
  queued_.clear();
  posted_ = completed_ = 0;
  wire_failure_ = nullptr;
}

void ProgressThread::abort(Wire& wire) {
  if (!wire.connection) {
    return;
  }
  const auto doomed = std::make_shared<Wire>(std::exchange(wire, {}));
  try {
    const std::scoped_lock lock(mutex_);
    aborts_.emplace_back([doomed] { doomed->abort(); });
  } catch (const std::exception&) {
    doomed->abort();  // no thread is to be had, so this one waits
  }
}

void ProgressThread::post(transport::Round round) {
  const std::scoped_lock lock(mutex_);
  queued_.push_back(std::move(round));
  ++posted_;
  poked_ = true;
  for_courier_.notify_one();
}

std::size_t ProgressThread::completed_rounds() {
  const std::scoped_lock lock(mutex_);
  return completed_;
}

bool ProgressThread::wire_is_idle() {
  const std::scoped_lock lock(mutex_);
  return established_ && completed_ == posted_;
}

void ProgressThread::pause(const Backoff& backoff, std::size_t completed, bool awaits_local_peer) {
  const Clock::time_point start = Clock::now();
  backoff.pause([&](Clock::duration nap) {
    std::unique_lock lock(mutex_);
    participant_.set_starved(awaits_local_peer || has_wire_work());
    for_caller_.wait_for(lock, nap, [&] { return completed_ > completed || over_; });
  });
  time_starved_ += Clock::now() - start;
}

bool ProgressThread::has_wire_work() const {
  return wire_ != nullptr && !wire_failure_ && (!established_ || completed_ < posted_);
}

void ProgressThread::run(const std::stop_token& stop) {
  Backoff backoff;
  while (!stop.stop_requested()) {
    bool progressed = exchange_messages();
    progressed |= move_rounds();
    if (over_) {
      break;
    }
    if (progressed) {
      backoff.reset();
      continue;
    }
    backoff.pause([&](Clock::duration nap) {
      std::unique_lock lock(mutex_);
      if (has_wire_work()) {
        nap = std::min<Clock::duration>(nap, kLongestNapInTransfer);
      }
      for_courier_.wait_for(lock, nap, [&] { return poked_; });
    });
  }
  dispatch(participant_, channel_);
}

/// Returns whether a message came or went.
bool ProgressThread::exchange_messages() {
  std::unique_lock lock(mutex_, std::defer_lock);
  bool progressed = false;
  try {
    lock.lock();
    poked_ = false;
    const std::vector<commit::Letter> letters = participant_.take_outbox();
    const bool listening = !participant_.has_outcome();
    lock.unlock();
    for (const commit::Letter& letter : letters) {
      send(letter, participant_.rules().job, channel_);
    }
    const std::optional<control::Envelope> envelope = listening ? channel_.receive() : std::nullopt;
    progressed = envelope || !letters.empty();

    lock.lock();
    // The clock comes second: after a freeze, what waits in the channel may clear the others.
    if (envelope) {
      hear(*envelope);
    } else {
      participant_.tick(Clock::now());
      if (!std::exchange(caught_up_, true)) {
        for_caller_.notify_one();
      }
    }
  } catch (const std::exception&) {
    if (!lock) {
      lock.lock();
    }
    participant_.break_down(
        commit::current_fault(participant_.rank(), "talking to the other ranks"), Clock::now());
  }
  over_ = participant_.has_outcome();
  if (participant_.has_instruction() || participant_.orphaned()) {
    for_caller_.notify_one();
  }
  return progressed;
}

void ProgressThread::hear(const control::Envelope& envelope) {
  if (envelope.is_peer_down) {
    participant_.hear_of_death(envelope.from, Clock::now());
    return;
  }
  commit::Message message;
  try {
    message = commit::unseal(participant_.rules().job, envelope.bytes);
  } catch (const Failure& failure) {
    log::warn(text("rank ", participant_.rank(), " refused a message from rank ", envelope.from,
                   ": ", failure.what()));
    return;
  }
  participant_.hear(envelope.from, message, Clock::now());
}

/// Returns whether a round was posted or completed.
bool ProgressThread::move_rounds() {
  const std::scoped_lock carrying(carrying_);
  std::unique_lock lock(mutex_);
  if (!has_wire_work()) {
    return false;
  }
  Wire& wire = *wire_;
  std::vector<transport::Round> rounds = std::exchange(queued_, {});
  const bool is_stranded = over_ || participant_.is_cut_short();
  lock.unlock();

  try {
    // The caller may be stuck behind a kernel that waits for a lost peer, so this cannot wait for
    // it.
    if (is_stranded) {
      throw Interrupted();
    }
    for (transport::Round& round : rounds) {
      wire.connection->post(std::move(round));
    }
    const std::size_t completed = wire.connection->poll();
    const bool established = wire.connection->established();
    lock.lock();
    established_ = established;
    if (completed > 0) {
      completed_ += completed;
      participant_.note_progress();
      for_caller_.notify_one();
    }
    return completed > 0 || !rounds.empty();
  } catch (const std::exception&) {
    if (lock) {
      lock.unlock();
    }
    if (!is_stranded) {
      const std::scoped_lock noting(mutex_);
      participant_.note_wire_fault(commit::current_fault(participant_.rank(), doing(phase_)));
    }
    abort(wire);
    lock.lock();
    wire_failure_ = std::current_exception();
    return true;
  }
}

}  // namespace weightcast::runtime
