#include "membership/rendezvous/client.hpp"

#include "base/interrupt_check.hpp"
#include "base/text.hpp"

namespace weightcast::membership {
namespace {

using control::Envelope;

/// After this much silence, rank 0 may have been replaced.
constexpr auto kSuspectSilence = 2 * control::kTcpHeartbeat;
/// Rank 0 is surely alive, though it cannot be reached, once it has rewritten its record so often.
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
                        [&] { return answer_ || refusal_; });
    if (const std::optional<Seated> seated = take_answer()) {
      return *seated;
    }
    if (Clock::now() >= deadline) {
      if (!connection_ || std::exchange(has_asked, true)) {
        give_up();
      }
      // Rank 0 then tells everybody who is absent.
      const RendezvousMessage abort = JoinAbort{.waited = options_.timeout.count()};
      router_.send_rendezvous({*connection_}, encode(abort));
      deadline = Clock::now() + kGrace;
    }
  }
}

std::optional<Seated> RendezvousClient::rejoin(const std::stop_token& stop,
                                               const std::function<void()>& on_wait) {
  for (InterruptCheck interrupts(on_wait);; interrupts.run()) {
    std::unique_lock lock(mutex_);
    options_.self.seat.is_returning = true;
    if (!answer_ && !refusal_ && !std::exchange(wants_seat_, true)) {
      store_failure_ = nullptr;
      changed_.notify_all();
    }
    changed_.wait_for(lock, stop, InterruptCheck::kInterval, [&] { return answer_ || refusal_; });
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
  if (answer_ || (wants_seat_ && !seated_on_)) {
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
    if (connection_ && connection_ != seated_on_) {
      router_.endpoint().close(*connection_);  // nothing that it has yet to send matters
    }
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
      router_.note_store_contact();
      const std::scoped_lock lock(mutex_);
      store_failure_ = nullptr;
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
    const bool is_applying = connection_ && !seated_on_;
    if ((wants_seat_ && !is_applying) || (connection_ && Clock::now() >= suspect)) {
      return true;
    }
    key_.rest();
    connection_ ? void(changed_.wait_until(lock, suspect)) : changed_.wait(lock);
  }
  return false;
}

void RendezvousClient::consider(const LeaderKey::Reading& reading) {
  if (reading.obstacle && wants_seat_ && !connection_ && !options_.self.seat.is_returning) {
    refusal_ = std::make_exception_ptr(PlanError(*reading.obstacle));
    changed_.notify_all();
  }
  if (!reading.record || is_closing_) {
    return;
  }
  if (reading.record->id != leader_.id) {
    const bool is_replaced =
        reading.record->replaces(leader_) && (!seated_on_ || seated_.is_elastic);
    if (connection_ && !is_replaced && !(wants_seat_ && seated_on_)) {
      return;
    }
    disconnect(Envelope::Kind::peer_down);
    if (!wants_seat_) {
      return;
    }
    has_answered_ = false;
    unreachable_since_.reset();
  }
  leader_ = *reading.record;
  if (wants_seat_ && !connection_ && !has_answered_) {
    redirect_.reset();
    apply(/*is_probe=*/false);
  }
}

void RendezvousClient::hear(control::ConnectionId from, std::span<const std::byte> bytes) {
  const auto message = decode<RendezvousMessage>(bytes);
  const std::scoped_lock lock(mutex_);
  if (from != connection_) {
    return;
  }
  has_answered_ = true;
  if (const auto* seated = std::get_if<Seated>(&message); seated != nullptr && !seated_on_) {
    answer_ = seated_ = *seated;
    wants_seat_ = has_channel_ = false;
    seated_on_ = from;
    router_.restart(seated->channel);
    router_.assign(0, from, /*is_initial=*/true);
  } else if (const auto* redirect = std::get_if<Redirect>(&message)) {
    redirect_ = *redirect;
    disconnect(Envelope::Kind::peer_down);
  } else if (const auto* rejected = std::get_if<Rejected>(&message)) {
    try {
      if (!seated_on_) {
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
  if (seated_on_ && (connection == seated_on_ || may_be_alive)) {
    apply(/*is_probe=*/true, connection == seated_on_ ? Clock::duration() : kGrace);
    return;
  }
  unreachable_since_ = unreachable_since_.value_or(leader_.rewrites);
  if (!seated_on_ && !closure.was_accepted &&
      leader_.rewrites >= *unreachable_since_ + kRewritesToBeSure) {
    const std::string what = text(options_.self.seat.name(), " on ", options_.self.host,
                                  " cannot reach trainer rank 0 on ", leader_.host, " at ",
                                  leader_.address.text(), " (", closure.reason,
                                  "); check the firewall, and give every rank the `address` at "
                                  "which the others reach its host");
    refusal_ = leader_.address.is_local() && leader_.host != options_.self.host
                   ? std::make_exception_ptr(UsageError(what))
                   : std::make_exception_ptr(TransportError(0, what));
    has_answered_ = true;
  }
  disconnect(Envelope::Kind::peer_down);
}

void RendezvousClient::apply(bool is_probe, Clock::duration delay) {
  connection_ = router_.endpoint().connect(leader_.address, leader_.id, delay);
  const RendezvousMessage application =
      Application{options_.build, encode(options_.self), is_probe};
  router_.send_rendezvous({*connection_}, encode(application));
}

void RendezvousClient::disconnect(Envelope::Kind how) {
  if (connection_) {
    router_.endpoint().close(*std::exchange(connection_, std::nullopt));
  }
  if (seated_on_) {
    router_.unassign(*std::exchange(seated_on_, std::nullopt), how);
  }
  changed_.notify_all();
}

std::optional<Seated> RendezvousClient::take_answer() {
  if (refusal_) {
    std::rethrow_exception(std::exchange(refusal_, nullptr));
  }
  if (!answer_ && store_failure_ && (!connection_ || seated_on_)) {
    std::rethrow_exception(store_failure_);
  }
  return std::exchange(answer_, std::nullopt);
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
              " s; check that it has started with this store and name, that the store is "
              "running, and that no other process has taken this seat",
              seat.engine ? ". To join a World that has already formed, its trainer must have "
                            "set `elastic`"
                          : ""));
}

}  // namespace weightcast::membership
