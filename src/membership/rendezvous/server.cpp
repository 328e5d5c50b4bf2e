#include "membership/rendezvous/server.hpp"

#include "base/interrupt_check.hpp"
#include "base/log.hpp"
#include "base/text.hpp"

namespace weightcast::membership {

using control::ConnectionId;

RendezvousServer::RendezvousServer(RendezvousOptions options, LeaderKey key,
                                   const std::string& address, bool is_elastic)
    : options_(std::move(options)),
      is_elastic_(is_elastic),
      key_(std::move(key)),
      record_{.id = control::random_id(), .host = options_.self.host},
      applicants_{{0, options_.self}},
      router_(options_.secret, {std::bind_front(&RendezvousServer::hear, this),
                                std::bind_front(&RendezvousServer::note_closure, this)}) {
  record_.address = router_.endpoint().listen(address, record_.id);
}

std::optional<int> RendezvousServer::form() {
  store_thread_.emplace([self = shared_from_this()] { self->maintain_record(); });
  const Clock::time_point deadline = deadline_in(options_.timeout);
  InterruptCheck interrupts(options_.on_wait);
  std::unique_lock lock(mutex_);
  try {
    while (!is_replaced_ && !try_to_form()) {
      changed_.wait_until(lock, std::min(deadline, Clock::now() + InterruptCheck::kInterval));
      if (Clock::now() >= deadline) {
        expired_ = expired_.value_or(options_.timeout.count());
      }
      lock.unlock();
      interrupts.run();
      lock.lock();
    }
  } catch (const std::exception& error) {
    const bool is_interrupted = !lock;  // only `on_wait` runs without the lock
    if (is_interrupted) {
      lock.lock();
    }
    const std::string reason =
        text("trainer rank 0 gave up waiting for the others: ", error.what());
    dismiss_all(Rejected{is_interrupted ? Fault{Fault::Kind::hook, 0, reason}
                                        : current_fault(0, "joining")});
    throw;
  }
  if (size_ == 0) {
    return std::nullopt;
  }
  lock.unlock();
  if (!is_elastic_) {
    store_thread_->finish_by(Clock::now() + kGrace);  // so that the key is gone
  }
  return size_;
}

void RendezvousServer::close() {
  {
    const std::scoped_lock lock(mutex_);
    dismiss_all(Redirect{});
  }
  router_.endpoint().stop();
  if (store_thread_) {
    store_thread_->finish_by(Clock::now() + kGrace);
    store_thread_.reset();
  }
}

void RendezvousServer::maintain_record() try {
  for (bool is_needed = publish(); is_needed; is_needed = await_turn()) {
    const LeaderKey::Reading reading = key_.read();
    if (reading.record && reading.record->replaces(record_)) {
      const std::scoped_lock lock(mutex_);
      if (is_elastic_ || size_ == 0) {
        is_replaced_ = true;
        router_.fail(
            "another trainer has taken over this World's name and its engines; end this one");
        dismiss_all(Redirect{});
      }
      return;
    }
    ++record_.rewrites;
    key_.write(reading.value, record_);  // this also restores a deleted or overwritten key
  }
  // An elastic World's record stays, so that the next trainer continues its lineage.
  if (const auto last = is_elastic_ ? std::nullopt : key_.read().record;
      last && last->id == record_.id) {
    key_.erase();
  }
  key_.close_sentinel();
} catch (const std::exception& error) {
  const std::scoped_lock lock(mutex_);
  if (size_ > 0 && is_elastic_ && !is_closing_ && router_.has_open_channel()) {
    log::warn(text("no more engines can join, because ", error.what()));
  }
  failure_ = std::current_exception();
  changed_.notify_all();
}

bool RendezvousServer::publish() {
  // A value without this job's signature is overwritten only after it has stayed the same for a
  // while. A running job with another secret would have rewritten it in that time.
  const Clock::time_point watched = Clock::now() + (5 * kRecordInterval);
  do {
    const LeaderKey::Reading reading = key_.read();
    if (reading.obstacle && !reading.is_of_earlier_release()) {
      throw PlanError(*reading.obstacle);
    }
    record_.succeed(reading.record);
    const bool may_write = reading.record || reading.value.empty() || Clock::now() >= watched;
    if (may_write && key_.write(reading.value, record_)) {
      const std::scoped_lock lock(mutex_);
      is_published_ = true;
      changed_.notify_all();
      return true;
    }
  } while (await_turn());
  return false;
}

bool RendezvousServer::await_turn() {
  std::unique_lock lock(mutex_);
  return !changed_.wait_for(lock, kRecordInterval,
                            [&] { return is_closing_ || (size_ > 0 && !is_elastic_); });
}

void RendezvousServer::hear(ConnectionId from, std::span<const std::byte> bytes) {
  const auto message = decode<RendezvousMessage>(bytes);
  const std::scoped_lock lock(mutex_);
  if (const auto* application = std::get_if<Application>(&message)) {
    if (connections_.insert(from).second) {
      hear_application(from, *application);
    }
  } else if (const auto* abort = std::get_if<JoinAbort>(&message)) {
    expired_ = expired_.value_or(abort->waited);
  }
  changed_.notify_all();
}

void RendezvousServer::hear_application(ConnectionId from, const Application& application) {
  const auto redirect = [&](std::string reason) {
    router_.send_rendezvous({from}, encode(RendezvousMessage(Redirect{std::move(reason)})));
  };
  if (application.is_probe && !is_closing_) {
    reject(from, {Fault::Kind::dropped, 0, "a rank lost its connection to trainer rank 0"});
    return;
  }
  if (is_closing_ || (size_ > 0 && !is_elastic_)) {
    redirect("");
    return;
  }
  Member member;
  std::optional<std::string> flaw = different_builds(
      "trainer rank 0", options_.build, "a rank that wants to join", application.build);
  if (application.build == options_.build) {
    member = decode<Member>(application.member);
    flaw = member.seat.flaw();
  }
  last_arrival_ = Clock::now();
  if (flaw && size_ == 0 && !is_elastic_) {
    conflict_ = flaw;
  } else if (flaw) {
    reject(from, {Fault::Kind::plan, 0, *flaw});
  } else if (size_ == 0) {
    applicants_[from] = std::move(member);
    for (const auto& [id, reason] :
         is_elastic_ ? find_displaced(applicants_, from) : std::map<ApplicantId, std::string>()) {
      reject(id, {Fault::Kind::dropped, 0, reason});
    }
  } else if (member.seat.engine) {
    seat(from, next_rank_++);
  } else {
    redirect(text(member.seat.name(),
                  " tried to join a World whose trainer already has all of its ranks"));
  }
}

void RendezvousServer::note_closure(ConnectionId connection, const control::Closure& /*closure*/) {
  const std::scoped_lock lock(mutex_);
  connections_.erase(connection);
  applicants_.erase(connection);
  router_.unassign(connection, control::Envelope::Kind::peer_down);
}

bool RendezvousServer::try_to_form() {
  if (failure_) {
    std::rethrow_exception(failure_);
  }
  if (!is_published_ && expired_) {
    throw LostRankError(-1, text("the store did not answer within ", *expired_,
                                 " s; check that the process which hosts it is running"));
  }
  const Seating seating = arrange(applicants_, is_elastic_);
  conflict_ = conflict_ ? conflict_ : seating.conflict;
  if (conflict_ && (expired_ || Clock::now() - last_arrival_ >= kGrace)) {
    throw PlanError(*conflict_);
  }
  if (expired_ && !seating.absent.empty()) {
    throw LostRankError(-1, text(abridged(seating.absent), " did not join within ", *expired_,
                                 " s; check that each has started with this store, name and "
                                 "secret, or raise join_timeout"));
  }
  if (!is_published_ || conflict_ || !seating.absent.empty()) {
    return false;
  }
  size_ = static_cast<int>(seating.order.size());
  for (const ApplicantId id : seating.order) {
    applicants_.erase(id);
    seat(id, next_rank_++);
  }
  for (const auto& [id, surplus] : std::exchange(applicants_, {})) {
    seat(id, next_rank_++);
  }
  changed_.notify_all();
  return true;
}

void RendezvousServer::seat(ConnectionId connection, int rank) {
  if (rank != 0) {
    router_.assign(rank, connection, /*is_initial=*/rank < size_, [&](std::uint32_t channel) {
      return encode(RendezvousMessage(Seated{rank, size_, is_elastic_, channel}));
    });
  }
}

void RendezvousServer::reject(ConnectionId connection, const Fault& fault) {
  log::warn(text("a process was refused: ", fault.message));
  applicants_.erase(connection);
  router_.send_rendezvous({connection},
                          encode(RendezvousMessage(Rejected{fault, /*is_alone=*/true})));
  router_.endpoint().close(connection);
}

void RendezvousServer::dismiss_all(const RendezvousMessage& message) {
  if (!std::exchange(is_closing_, true)) {
    router_.send_rendezvous({connections_.begin(), connections_.end()}, encode(message));
  }
  changed_.notify_all();
}

}  // namespace weightcast::membership
