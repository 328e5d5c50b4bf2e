#include "membership/rendezvous/client.hpp"

#include "base/interrupt_check.hpp"
#include "base/text.hpp"

namespace weightcast::membership {
namespace {

using control::Envelope;

/// After this much silence, rank 0 may have been replaced.
constexpr auto kSuspectSilence = 2 * control::kTcpHeartbeat;
/// If rank 0 rewrites its record this many times, it is certainly alive, even if it is unreachable.
constexpr std::uint64_t kRewritesToBeSure = 4;

}  // namespace

RendezvousClient::RendezvousClient(RendezvousOptions options, LeaderKey key)
    : options_(std::move(options)),
      key_(std::move(key)),
      router_(options_.secret, {std::bind_front(&RendezvousClient::hear, this),
                                std::bind_front(&RendezvousClient::note_closure, this)}) {}

Seated RendezvousClient::join() {
  store_thread_.emplace([self = shared_from_this()] { self->watch_store(); });
  Clock::time_point deadline = deadline_in(options_.timeout);
  bool has_asked = false;
  for (InterruptCheck interrupts(options_.on_wait);; interrupts.run()) {
    std::unique_lock lock(mutex_);
    changed_.wait_until(lock, std::min(deadline, Clock::now() + InterruptCheck::kInterval),
                        [&] { return has_answer_ || refusal_; });
    if (const std::optional<Seated> seated = take_answer()) {
      return *seated;
    }
    if (Clock::now() >= deadline) {
      if (!is_connected() || std::exchange(has_asked, true)) {
        give_up();
      }
      // Rank 0 answers this by telling every process which seats are empty.
      const RendezvousMessage abort = JoinAbort{.waited = options_.timeout.count()};
      router_.send_rendezvous({connection_}, encode(abort));
      deadline = Clock::now() + kGrace;
    }
  }
}

std::optional<Seated> RendezvousClient::rejoin(const std::stop_token& stop,
                                               const std::function<void()>& on_wait) {
  for (InterruptCheck interrupts(on_wait);; interrupts.run()) {
    std::unique_lock lock(mutex_);
    options_.self.seat.is_returning = true;
    if (!wants_seat_) {
      // A store in the dying trainer's process needs a moment to go, and torch prints a stack trace
      // if that happens during a call.
      changed_.wait_for(lock, stop, InterruptCheck::kInterval, [&] { return has_answer_; });
    }
    if (!has_answer_ && !refusal_ && !std::exchange(wants_seat_, true)) {
      store_failure_ = nullptr;
      changed_.notify_all();
    }
    changed_.wait_for(lock, stop, InterruptCheck::kInterval,
                      [&] { return has_answer_ || refusal_; });
    if (store_failure_ && redirect_) {
      return std::nullopt;
    }
    if (std::optional<Seated> seated = take_answer(); seated || stop.stop_requested()) {
      return seated;
    }
  }
}

std::unique_ptr<control::Channel> RendezvousClient::open_channel() {
  const std::scoped_lock lock(mutex_);
  if (has_answer_ || (wants_seat_ && !has_seat())) {
    throw LostRankError(0, "trainer rank 0 has left; make a new World");
  }
  if (std::exchange(has_channel_, true) && seated_.rank >= seated_.size) {
    throw UsageError("a World that joined late serves one Broadcaster; make a new World");
  }
  wants_seat_ = false;
  return router_.open_channel();
}

void RendezvousClient::close() {
  {
    const std::scoped_lock lock(mutex_);
    is_closing_ = true;
    changed_.notify_all();
  }
  router_.endpoint().stop();
  if (store_thread_) {
    store_thread_->finish_by(Clock::now() + kRecordInterval);
    store_thread_.reset();
  }
}

void RendezvousClient::watch_store() {
  for (const Backoff backoff(kRecordInterval / 2); await_need(backoff);) {
    try {
      const LeaderKey::Reading reading = key_.read();
      const std::scoped_lock lock(mutex_);
      store_failure_ = nullptr;
      judge_silence(reading);
      consider(reading);
    } catch (const std::exception&) {
      const std::scoped_lock lock(mutex_);
      store_failure_ = std::current_exception();
    }
  }
}

bool RendezvousClient::await_need(const Backoff& backoff) {
  std::unique_lock lock(mutex_);
  backoff.pause(
      [&](Clock::duration nap) { changed_.wait_for(lock, nap, [&] { return is_closing_; }); });
  while (!is_closing_) {
    const Clock::time_point suspect = router_.endpoint().last_heard() + kSuspectSilence;
    const bool is_looking = wants_seat_ && state_ != State::applying;
    if (is_looking || (is_connected() && Clock::now() >= suspect)) {
      return true;
    }
    key_.close_sentinel();
    silent_since_.reset();
    if (is_connected()) {
      changed_.wait_until(lock, suspect);
    } else {
      changed_.wait(lock);
    }
  }
  return false;
}

/// Only an elastic World keeps a record, from which a process can tell whether a silent rank 0 has
/// stopped, or runs on and may drop it.
void RendezvousClient::judge_silence(const LeaderKey::Reading& reading) {
  if (!seated_.is_elastic || !reading.record || reading.record->id != leader_.id) {
    return;
  }
  silent_since_ = silent_since_.value_or(reading.record->rewrites);
  if (reading.record->rewrites < *silent_since_ + kRewritesToBeSure) {
    router_.note_root_stopped();
  } else if (state_ == State::refused) {
    state_ = State::dismissed;
    refusal_ = std::make_exception_ptr(DroppedError(
        0, text("trainer rank 0 goes on without ", options_.self.seat.name(),
                ", which can no longer connect to it; check the firewall, and join afresh")));
    changed_.notify_all();
  }
}

void RendezvousClient::consider(const LeaderKey::Reading& reading) {
  if (reading.obstacle && wants_seat_ && !is_connected() && !options_.self.seat.is_returning) {
    refusal_ = std::make_exception_ptr(PlanError(*reading.obstacle));
    changed_.notify_all();
  }
  if (!reading.record || is_closing_) {
    return;
  }
  if (reading.record->id != leader_.id) {
    if (!should_follow(*reading.record)) {
      return;
    }
    disconnect(Envelope::Kind::peer_down);
    if (!wants_seat_) {
      return;
    }
    state_ = State::searching;
    unreachable_since_.reset();
    silent_since_.reset();
    redirect_.reset();
  }
  leader_ = *reading.record;
  if (state_ == State::searching) {
    connect(State::applying);
  }
}

bool RendezvousClient::should_follow(const LeaderRecord& record) const {
  if (options_.self.seat.is_returning && leader_.replaces(record)) {
    return false;  // an old record has been written back to the store
  }
  if (has_seat()) {
    return wants_seat_ || (seated_.is_elastic && record.replaces(leader_));
  }
  return state_ != State::applying || record.replaces(leader_);
}

void RendezvousClient::hear(control::ConnectionId from, std::span<const std::byte> bytes) {
  const auto message = decode<RendezvousMessage>(bytes);
  const std::scoped_lock lock(mutex_);
  if (from != connection_) {
    return;
  }
  if (const auto* seated = std::get_if<Seated>(&message); seated && state_ == State::applying) {
    state_ = State::seated;
    seated_ = *seated;
    seated_on_ = from;
    has_answer_ = true;
    wants_seat_ = has_channel_ = false;
    router_.restart(seated->channel);
    router_.assign(0, from, /*is_initial=*/true);
  } else if (const auto* redirect = std::get_if<Redirect>(&message)) {
    redirect_ = *redirect;
    disconnect(Envelope::Kind::peer_down);
  } else if (const auto* rejected = std::get_if<Rejected>(&message)) {
    try {
      if (state_ == State::applying) {
        throw_fault(rejected->fault);
      }
    } catch (const Error&) {
      refusal_ = std::current_exception();
    }
    disconnect(Envelope::Kind::disconnected);
  }
  changed_.notify_all();
}

void RendezvousClient::note_closure(control::ConnectionId connection,
                                    const control::Closure& closure) {
  const std::scoped_lock lock(mutex_);
  if (connection != connection_ || is_closing_) {
    return;
  }
  // A link can break while rank 0 lives on and drops this rank, so only a refused connection proves
  // its death. A host that stays unreachable for long counts as dead too.
  const bool may_be_alive = closure.is_unreachable &&
                            Clock::now() - router_.endpoint().last_heard() < control::kHostTimeout;
  if (state_ == State::seated) {
    connect(State::probing);
  } else if (state_ == State::probing && may_be_alive) {
    connect(State::probing, kGrace);
  } else if (state_ == State::probing) {
    disconnect(Envelope::Kind::peer_down);
    state_ = State::refused;
    silent_since_.reset();
  } else {
    state_ = State::searching;
    if (!closure.was_accepted) {
      note_unreachable(closure.reason);
    }
    changed_.notify_all();
  }
}

/// The record of a dead rank 0 stays in the store, so this is an error only if the record changes.
void RendezvousClient::note_unreachable(const std::string& reason) {
  unreachable_since_ = unreachable_since_.value_or(leader_.rewrites);
  if (leader_.rewrites < *unreachable_since_ + kRewritesToBeSure) {
    return;
  }
  const std::string what = text(
      options_.self.seat.name(), " on ", options_.self.host, " cannot reach trainer rank 0 on ",
      leader_.host, " at ", leader_.address.text(), " (", reason,
      "); check the firewall, and give every rank the `address` at which the others reach "
      "its host");
  if (options_.self.seat.is_returning) {
    refusal_ = std::make_exception_ptr(DroppedError(0, what));  // that trainer goes on without it
  } else if (leader_.address.is_local() && leader_.host != options_.self.host) {
    refusal_ = std::make_exception_ptr(UsageError(what));
  } else {
    refusal_ = std::make_exception_ptr(TransportError(0, what));
  }
  state_ = State::dismissed;
}

void RendezvousClient::connect(State state, Clock::duration delay) {
  state_ = state;
  connection_ = router_.endpoint().connect(leader_.address, leader_.id, delay);
  const RendezvousMessage application =
      Application{options_.build, encode(options_.self), state == State::probing};
  router_.send_rendezvous({connection_}, encode(application));
}

void RendezvousClient::disconnect(Envelope::Kind how) {
  state_ = State::dismissed;
  router_.endpoint().close(std::exchange(connection_, 0));
  router_.unassign(seated_on_, how);
  changed_.notify_all();
}

std::optional<Seated> RendezvousClient::take_answer() {
  if (refusal_) {
    std::rethrow_exception(std::exchange(refusal_, nullptr));
  }
  if (std::exchange(has_answer_, false)) {
    return seated_;
  }
  // A process that has applied waits for rank 0 to say why the join failed, even if the store has
  // failed too.
  if (store_failure_ && state_ != State::applying) {
    std::rethrow_exception(store_failure_);
  }
  return std::nullopt;
}

void RendezvousClient::give_up() const {
  const Seat& seat = options_.self.seat;
  if (redirect_ && !redirect_->reason.empty()) {
    throw PlanError(text(redirect_->reason, ", and no new trainer rank 0 started within ",
                         options_.timeout.count(),
                         " s; only engines join late, so restart all of the trainer's ranks"));
  }
  throw LostRankError(
      0, text("trainer rank 0 did not answer ", seat.name(), " within ", options_.timeout.count(),
              " s; check that it has started with this store, name and secret, that the store is "
              "running, and that no other process has taken this seat",
              seat.engine ? ". To join a World that has already formed, its trainer must have "
                            "set `elastic`"
                          : ""));
}

}  // namespace weightcast::membership
