#include "runtime/progress_thread.hpp"

#include <memory>
#include <utility>

#include "base/log.hpp"

namespace weightcast::runtime {
namespace {

using namespace std::chrono_literals;

/// MPI and TCP move bytes only while they are polled. This also bounds how late a thread that
/// sleeps in the transport sees a new round or a message.
constexpr auto kLongestNapInTransfer = 100us;
/// A completed round wakes the caller at once. This bounds how late it sees a failure.
constexpr auto kLongestNapForRound = 1ms;
/// Between attempts, a polled channel is looked at ever more rarely, down to this interval.
constexpr auto kLongestIdleNap = 80ms;
constexpr int kIdleNapDivisor = 64;
/// The last messages of a call are small, so only a lost peer can hold them up.
constexpr auto kFlushLimit = 1s;

}  // namespace

ProgressThread::Activity::Activity(ProgressThread& thread, std::function<void()> on_wait)
    : thread_(thread) {
  thread.interrupts_ = InterruptCheck(std::move(on_wait));
  const std::scoped_lock lock(thread.mutex_);
  thread.is_active_ = true;
  thread.is_flushed_ = thread.is_caught_up_ = thread.is_over_ = false;
}

ProgressThread::Activity::~Activity() {
  thread_.release_wire();
  std::unique_lock lock(thread_.mutex_);
  thread_.participant_.stop_listening();
  thread_.is_active_ = false;
  thread_.poke();
  thread_.for_caller_.wait(lock, [&] { return thread_.is_flushed_; });
  const std::vector<std::jthread> aborts = std::exchange(thread_.aborts_, {});
  lock.unlock();
  thread_.interrupts_ = InterruptCheck();
}

ProgressThread::ProgressThread(std::unique_ptr<control::Channel> channel, commit::Rules rules,
                               int rank, membership::JoinService::Config join)
    : protocol_(std::move(rules), rank, std::move(join)),
      channel_(std::move(channel)),
      is_polled_(!channel_->notify([this] {
        const std::scoped_lock lock(mutex_);
        poke();
      })),
      thread_([this](const std::stop_token& stop) { run(stop); }) {}

ProgressThread::~ProgressThread() {
  try {
    leave(/*on_purpose=*/false);
  } catch (const std::exception& error) {
    log::warn(error.what());  // the other ranks time out instead
  }
  thread_.request_stop();
  const std::scoped_lock lock(mutex_);
  poke();
}

void ProgressThread::hold_lease(Lease lease) {
  with_protocol([&](auto& /*protocol*/) { lease_.hold(std::move(lease)); });
}

void ProgressThread::leave(bool on_purpose) {
  const Activity activity(*this, {});
  with_protocol([&](commit::RankProtocol& protocol) { protocol.leave(on_purpose); });
}

std::optional<membership::Message> ProgressThread::next_join_message(Clock::time_point deadline) {
  for (;; interrupts_.run()) {
    std::unique_lock lock(mutex_);
    const Clock::time_point until =
        interrupts_.has_hook() ? std::min(deadline, Clock::now() + InterruptCheck::kInterval)
                               : deadline;
    if (for_caller_.wait_until(lock, until, [&] { return protocol_.has_join_message(); }) ||
        until == deadline) {
      return protocol_.next_join_message();
    }
  }
}

std::optional<commit::Instruction> ProgressThread::next(
    const std::stop_token& stop, const std::function<void()>& on_lease_change) {
  std::unique_lock lock(mutex_);
  const auto has_news = [&] {
    return participant_.has_instruction() || participant_.is_orphaned();
  };
  const auto has_lease_changed = [&] {
    return on_lease_change && !participant_.is_engaged() && lease_.has_changed();
  };
  // A caller that only polls must still get what is waiting in the channel.
  for_caller_.wait(lock, [&] { return is_caught_up_ || has_news(); });
  while (!has_news() && !(stop.stop_requested() && participant_.stop_listening())) {
    if (has_lease_changed()) {
      lease_.acknowledge_change();
      lock.unlock();
      on_lease_change();
    } else {
      const Clock::duration limit = interrupts_.has_hook() ? InterruptCheck::kInterval : 1h;
      for_caller_.wait_for(lock, stop, limit, [&] { return has_news() || has_lease_changed(); });
      lock.unlock();
      check_interrupts();
    }
    lock.lock();
  }
  std::optional<commit::Instruction> instruction = participant_.next_instruction();
  const auto* outcome = instruction ? std::get_if<commit::Outcome>(&*instruction) : nullptr;
  is_over_ = outcome != nullptr && outcome->is_final();
  return instruction;
}

void ProgressThread::answer(commit::Answer answer) {
  with_protocol([&](auto& /*protocol*/) {
    if (answer.phase == commit::Phase::resume) {
      lease_.note_resumed();
    }
    participant_.answer(std::move(answer));
  });
}

bool ProgressThread::abort_attempt() {
  return with_protocol([&](auto& /*protocol*/) {
    participant_.abort(current_fault(participant_.rank(), "waiting"), Clock::now());
    return participant_.has_instruction() || is_over_ || !participant_.stop_listening();
  });
}

void ProgressThread::check_interrupts() {
  try {
    interrupts_.run();
  } catch (const HookError&) {
    if (!abort_attempt()) {
      throw;
    }
    interrupts_ = InterruptCheck();
  }
}

void ProgressThread::check() {
  check_interrupts();
  const std::scoped_lock lock(mutex_);
  if (is_stranded()) {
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
  set_starved(false);
}

void ProgressThread::note_stream_wait(std::size_t rounds) {
  const std::scoped_lock lock(mutex_);
  stream_wait_ = std::max(stream_wait_, rounds);
  set_starved(is_caller_starved_);
}

void ProgressThread::set_starved(bool is_caller_starved) {
  is_caller_starved_ = is_caller_starved;
  participant_.set_starved(is_caller_starved || completed_ < stream_wait_);
  set_waiting(is_caller_waiting_);
}

void ProgressThread::set_waiting(bool is_caller_waiting) {
  is_caller_waiting_ = is_caller_waiting;
  wait_timer_.set_waiting(is_caller_waiting || completed_ < stream_wait_);
}

Clock::duration ProgressThread::time_waited() {
  const std::scoped_lock lock(mutex_);
  return wait_timer_.total();
}

void ProgressThread::drive(Wire& wire, commit::Phase phase) {
  const std::scoped_lock lock(mutex_);
  wire_ = &wire;
  phase_ = phase;
  poke();
}

void ProgressThread::release_wire() {
  // `wire_` is cleared first, or the thread could keep retaking `driving_` while this call waits.
  std::unique_lock lock(mutex_);
  wire_ = nullptr;
  lock.unlock();
  const std::scoped_lock driving(driving_);
  lock.lock();
  is_established_ = false;
  queued_.clear();
  posted_ = completed_ = stream_wait_ = 0;
  set_waiting(false);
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
    doomed->abort();  // no new thread can be started, so this one waits
  }
}

void ProgressThread::post(transport::Round round) {
  const std::scoped_lock lock(mutex_);
  queued_.push_back(std::move(round));
  ++posted_;
  poke();
}

std::size_t ProgressThread::completed_rounds() {
  const std::scoped_lock lock(mutex_);
  return completed_;
}

bool ProgressThread::wire_is_idle() {
  const std::scoped_lock lock(mutex_);
  return is_established_ && completed_ == posted_;
}

void ProgressThread::pause(const Backoff& backoff, std::size_t completed, Awaited awaited) {
  const auto mark = [&](bool is_waiting) {
    const std::scoped_lock lock(mutex_);
    set_waiting(is_waiting);
  };
  const auto sleep = [&](Clock::duration nap) {
    std::unique_lock lock(mutex_);
    set_starved(awaited == Awaited::local_peer || (awaited != Awaited::own_gpu && has_wire_work()));
    for_caller_.wait_for(lock, nap, [&] { return completed_ > completed || is_stranded(); });
  };
  mark(awaited != Awaited::own_gpu);
  // Spinning would take a core from the progress thread, and from the kernel's network stack.
  awaited == Awaited::completion ? sleep(kLongestNapForRound) : backoff.pause(sleep);
  mark(false);
}

void ProgressThread::poke() {
  is_poked_ = true;
  for_thread_.notify_one();
}

bool ProgressThread::has_wire_work() const {
  return wire_ != nullptr && !wire_failure_ && (!is_established_ || completed_ < posted_);
}

bool ProgressThread::is_stranded() { return is_over_ || participant_.is_cut_short(); }

void ProgressThread::nap(std::unique_lock<std::mutex>& lock, const Backoff& busy,
                         const Backoff& idle) {
  const auto sleep = [&](Clock::duration time) {
    lock.lock();
    for_thread_.wait_for(lock, time, [&] { return is_poked_; });
  };
  const bool is_moving = has_wire_work();
  const bool is_engaged = participant_.is_engaged();
  const bool leads = participant_.coordinator() != nullptr;
  const bool has_lease = lease_.can_expire() && !is_polled_;
  const bool is_polling = is_polled_ && is_active_;
  const auto beat =
      std::chrono::duration_cast<Clock::duration>(participant_.rules().heartbeat_interval());
  lock.unlock();
  if (is_moving) {
    if (!await_wire()) {
      busy.pause([&](Clock::duration time) {
        sleep(std::min<Clock::duration>(time, kLongestNapInTransfer));
      });
    }
  } else if (is_polling) {
    (is_engaged ? busy : idle).pause(sleep);
  } else if (is_engaged) {
    sleep(std::min<Clock::duration>(beat / 4, leads ? 20ms : 1s));
  } else {
    sleep(has_lease ? Clock::duration(500ms) : Clock::duration(1h));
  }
}

bool ProgressThread::await_wire() {
  const std::scoped_lock driving(driving_);
  std::unique_lock lock(mutex_);
  if (is_poked_ || !has_wire_work()) {
    return true;
  }
  transport::Connection& connection = *wire_->connection;
  lock.unlock();
  return connection.await_work(kLongestNapInTransfer);
}

void ProgressThread::run(const std::stop_token& stop) {
  Backoff busy;
  Backoff idle(kLongestIdleNap, kIdleNapDivisor);
  while (!stop.stop_requested()) {
    std::unique_lock lock(mutex_);
    const bool was_poked = std::exchange(is_poked_, false);
    const bool may_run = is_active_ || !is_polled_;
    const bool must_flush = !is_active_ && !is_flushed_;
    lock.unlock();
    bool has_moved = false;
    if (must_flush) {
      flush();
    } else if (may_run) {
      has_moved = exchange_messages();
      has_moved |= move_rounds();
    }
    if (has_moved || was_poked) {
      busy.reset();
      idle.reset();
    }
    if (!has_moved && !must_flush) {
      check_lease();
      lock.lock();
      if (!stop.stop_requested()) {
        nap(lock, busy, idle);
      }
    }
  }
}

/// Returns whether a message came or went.
bool ProgressThread::exchange_messages() {
  bool has_moved = false;
  std::unique_lock lock(mutex_, std::defer_lock);
  try {
    const std::optional<control::Envelope> envelope =
        is_broken_ ? std::nullopt : channel_->receive();
    lock.lock();
    // Deadlines are checked only when the channel is empty. After this process has been frozen, the
    // waiting messages may show that the other ranks were not silent.
    if (envelope) {
      protocol_.hear(*envelope, Clock::now());
    } else {
      participant_.tick(Clock::now());
      if (is_active_ && !std::exchange(is_caught_up_, true)) {
        for_caller_.notify_one();
      }
    }
    lock.unlock();
    has_moved = send_outbox() || envelope;
  } catch (const std::exception&) {
    if (!lock) {
      lock.lock();
    }
    is_broken_ = has_moved = true;
    protocol_.break_down(current_fault(participant_.rank(), "talking to the other ranks"));
  }
  if (!lock) {
    lock.lock();
  }
  if (is_active_ && (participant_.has_instruction() || participant_.is_orphaned() ||
                     protocol_.has_join_message())) {
    for_caller_.notify_one();
  }
  return has_moved;
}

bool ProgressThread::send_outbox() {
  std::unique_lock lock(mutex_);
  const auto outbox = protocol_.take_outbox(Clock::now());
  lock.unlock();
  for (const auto& [to, message] : outbox) {
    channel_->send(to, commit::seal(message));
    if (const auto* own = std::get_if<commit::Message>(&message);
        own != nullptr && std::holds_alternative<commit::Evict>(*own)) {
      channel_->stop_awaiting(to.front());
    }
  }
  return !outbox.empty();
}

void ProgressThread::flush() {
  try {
    send_outbox();
    const Clock::time_point deadline = Clock::now() + kFlushLimit;
    for (const Backoff backoff; !channel_->flushed() && Clock::now() < deadline;) {
      backoff.pause();
    }
  } catch (const std::exception& error) {
    log::warn(error.what());  // a rank that misses a message times out
  }
  const std::scoped_lock lock(mutex_);
  is_flushed_ = true;
  for_caller_.notify_one();
}

void ProgressThread::check_lease() {
  const std::optional<control::Contact> contact = channel_->last_contact();
  std::unique_lock lock(mutex_);
  if (lease_.check(lock, participant_, contact)) {
    for_caller_.notify_one();
  }
}

/// Returns whether a round was posted or completed.
bool ProgressThread::move_rounds() {
  const std::scoped_lock driving(driving_);
  std::unique_lock lock(mutex_);
  if (!has_wire_work()) {
    return false;
  }
  Wire& wire = *wire_;
  std::vector<transport::Round> rounds = std::exchange(queued_, {});
  const bool must_abort = is_stranded();
  lock.unlock();

  try {
    // The caller may be stuck behind a kernel that waits for a lost peer, so this thread aborts.
    if (must_abort) {
      throw Interrupted();
    }
    for (transport::Round& round : rounds) {
      wire.connection->post(std::move(round));
    }
    const std::size_t completed = wire.connection->poll();
    const bool is_established = wire.connection->established();
    lock.lock();
    is_established_ = is_established;
    if (completed > 0) {
      completed_ += completed;
      participant_.note_progress();
      set_starved(is_caller_starved_);
      for_caller_.notify_one();
    }
    return completed > 0 || !rounds.empty();
  } catch (const std::exception&) {
    if (lock) {
      lock.unlock();
    }
    if (!must_abort) {
      const std::scoped_lock noting(mutex_);
      participant_.note_transport_fault(current_fault(participant_.rank(), doing(phase_)));
    }
    abort(wire);
    lock.lock();
    wire_failure_ = std::current_exception();
    return true;
  }
}

}  // namespace weightcast::runtime
