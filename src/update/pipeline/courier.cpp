#include "update/pipeline/courier.hpp"

#include <memory>
#include <utility>

#include "base/failure.hpp"
#include "base/log.hpp"
#include "base/text.hpp"
#include "control/all_gather.hpp"

namespace weightcast::update {
namespace {

using namespace std::chrono_literals;

// MPI moves bytes only while it is polled.
constexpr auto kLongestNapInTransfer = 100us;
// The last words of an update are small, so only a lost peer can hold them up.
constexpr Seconds kFlushPatience = 1s;

void send(const protocol::Letter& letter, protocol::JobId job, control::Channel& channel) {
  channel.send(letter.to, protocol::seal(job, letter.message));
  if (std::holds_alternative<protocol::Dismissal>(letter.message)) {
    channel.write_off(letter.to);
  }
}

}  // namespace

void dispatch(protocol::Member& member, control::Channel& channel) noexcept {
  const auto attempt = [](const auto& action) {
    try {
      action();
    } catch (const std::exception& error) {
      log::warn(error.what());  // whoever misses the message has a deadline
    }
  };
  for (const protocol::Letter& letter : member.take_outbox()) {
    attempt([&] { send(letter, member.rules().job, channel); });
  }
  attempt([&] { control::flush(channel, kFlushPatience); });
}

Courier::Courier(protocol::Member& member, control::Channel& channel, Lookout lookout)
    : member_(member),
      channel_(channel),
      lookout_(std::move(lookout)),
      thread_([this](const std::stop_token& stop) { run(stop); }) {}

std::optional<protocol::Instruction> Courier::next(const std::stop_token& stop) {
  std::unique_lock lock(mutex_);
  const auto has_news = [&] { return member_.has_instruction() || member_.orphaned(); };
  // A caller that only polls must still get what is waiting in the channel.
  for_caller_.wait(lock, [&] { return caught_up_ || has_news(); });
  while (!for_caller_.wait_for(lock, stop, Lookout::kInterval, has_news) &&
         !stop.stop_requested()) {
    lock.unlock();
    look_out();
    lock.lock();
  }
  return member_.next_instruction();
}

void Courier::answer(protocol::Answer answer) {
  const std::scoped_lock lock(mutex_);
  member_.answer(std::move(answer));
  poked_ = true;
  for_courier_.notify_one();
}

bool Courier::withdraw() {
  const std::scoped_lock lock(mutex_);
  member_.withdraw(protocol::current_fault(member_.rank(), "waiting"), Clock::now());
  poked_ = true;
  for_courier_.notify_one();
  return member_.engaged() || over_;
}

void Courier::look_out() {
  try {
    lookout_.look();
  } catch (const HookError&) {
    if (!withdraw()) {
      throw;
    }
    lookout_ = Lookout();
  }
}

void Courier::check() {
  look_out();
  const std::scoped_lock lock(mutex_);
  if (over_ || member_.is_cut_short()) {
    throw Interrupted();
  }
  if (wire_failure_) {
    std::rethrow_exception(wire_failure_);
  }
}

void Courier::await(const std::function<bool()>& done) {
  const Backoff backoff;
  for (check(); !done(); check()) {
    backoff.pause();
  }
}

void Courier::note_progress() {
  const std::scoped_lock lock(mutex_);
  member_.note_progress();
  member_.set_starved(false);
}

void Courier::carry(Wire& wire, protocol::Phase phase) {
  const std::scoped_lock lock(mutex_);
  wire_ = &wire;
  phase_ = phase;
  poked_ = true;
  for_courier_.notify_one();
}

void Courier::set_down() {
  const std::scoped_lock carrying(carrying_);
  const std::scoped_lock lock(mutex_);
  wire_ = nullptr;
  established_ = false;
  queued_.clear();
  posted_ = completed_ = 0;
  wire_failure_ = nullptr;
}

void Courier::abort(Wire& wire) {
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

void Courier::post(transport::Round round) {
  const std::scoped_lock lock(mutex_);
  queued_.push_back(std::move(round));
  ++posted_;
  poked_ = true;
  for_courier_.notify_one();
}

std::size_t Courier::completed_rounds() {
  const std::scoped_lock lock(mutex_);
  return completed_;
}

bool Courier::wire_is_idle() {
  const std::scoped_lock lock(mutex_);
  return established_ && completed_ == posted_;
}

void Courier::pause(const Backoff& backoff, std::size_t completed, bool awaits_neighbour) {
  const Clock::time_point start = Clock::now();
  backoff.pause([&](Clock::duration nap) {
    std::unique_lock lock(mutex_);
    member_.set_starved(awaits_neighbour || has_wire_work());
    for_caller_.wait_for(lock, nap, [&] { return completed_ > completed || over_; });
  });
  time_starved_ += Clock::now() - start;
}

bool Courier::has_wire_work() const {
  return wire_ != nullptr && !wire_failure_ && (!established_ || completed_ < posted_);
}

void Courier::run(const std::stop_token& stop) {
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
  dispatch(member_, channel_);
}

/// Returns whether a message came or went.
bool Courier::exchange_messages() {
  std::unique_lock lock(mutex_, std::defer_lock);
  bool progressed = false;
  try {
    lock.lock();
    poked_ = false;
    const std::vector<protocol::Letter> letters = member_.take_outbox();
    const bool listening = !member_.has_outcome();
    lock.unlock();
    for (const protocol::Letter& letter : letters) {
      send(letter, member_.rules().job, channel_);
    }
    const std::optional<control::Envelope> envelope = listening ? channel_.receive() : std::nullopt;
    progressed = envelope || !letters.empty();

    lock.lock();
    // The clock comes second: after a freeze, what waits in the channel may clear the others.
    if (envelope) {
      hear(*envelope);
    } else {
      member_.tick(Clock::now());
      if (!std::exchange(caught_up_, true)) {
        for_caller_.notify_one();
      }
    }
  } catch (const std::exception&) {
    if (!lock) {
      lock.lock();
    }
    member_.break_down(protocol::current_fault(member_.rank(), "talking to the other ranks"),
                       Clock::now());
  }
  over_ = member_.has_outcome();
  if (member_.has_instruction() || member_.orphaned()) {
    for_caller_.notify_one();
  }
  return progressed;
}

void Courier::hear(const control::Envelope& envelope) {
  if (envelope.is_obituary) {
    member_.hear_of_death(envelope.from, Clock::now());
    return;
  }
  protocol::Message message;
  try {
    message = protocol::unseal(member_.rules().job, envelope.bytes);
  } catch (const Failure& failure) {
    log::warn(text("rank ", member_.rank(), " refused a message from rank ", envelope.from, ": ",
                   failure.what()));
    return;
  }
  member_.hear(envelope.from, message, Clock::now());
}

/// Returns whether a round was posted or completed.
bool Courier::move_rounds() {
  const std::scoped_lock carrying(carrying_);
  std::unique_lock lock(mutex_);
  if (!has_wire_work()) {
    return false;
  }
  Wire& wire = *wire_;
  std::vector<transport::Round> rounds = std::exchange(queued_, {});
  const bool is_stranded = over_ || member_.is_cut_short();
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
      member_.note_progress();
      for_caller_.notify_one();
    }
    return completed > 0 || !rounds.empty();
  } catch (const std::exception&) {
    if (lock) {
      lock.unlock();
    }
    if (!is_stranded) {
      const std::scoped_lock noting(mutex_);
      member_.note_wire_fault(protocol::current_fault(member_.rank(), doing(phase_)));
    }
    abort(wire);
    lock.lock();
    wire_failure_ = std::current_exception();
    return true;
  }
}

}  // namespace weightcast::update
