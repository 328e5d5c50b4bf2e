#include "control/post_office.hpp"

#include <condition_variable>
#include <deque>
#include <map>
#include <mutex>
#include <set>
#include <utility>

#include "base/detachable_thread.hpp"
#include "base/failure.hpp"
#include "base/text.hpp"

namespace weightcast::control {
namespace {

/// How long a leader waits for its followers' goodbyes. Only a dead or frozen one takes so long.
constexpr std::chrono::seconds kLinger{2};
constexpr std::chrono::seconds kClosingLimit = kLinger + std::chrono::seconds(1);

}  // namespace

/// What the callers, the writing thread and the reading thread share.
class PostOffice::Impl : public std::enable_shared_from_this<Impl> {
 public:
  using Task = std::function<void(Mailboxes&)>;

  Impl(Clients clients, std::string name) : clients_(std::move(clients)), name_(std::move(name)) {}

  /// Runs `body` with a client of its own. What it throws ends the office.
  std::unique_ptr<DetachableThread> start(void (Impl::*body)(Mailboxes&)) {
    return std::make_unique<DetachableThread>([self = shared_from_this(), body] {
      try {
        Mailboxes mailboxes(self->clients_, self->name_, self->id);
        (*self.*body)(mailboxes);
      } catch (const UsageError&) {
        self->fail(std::current_exception());
      } catch (const std::exception& error) {
        self->fail(std::make_exception_ptr(
            Failure(text("the store failed: ", reason_for(error),
                         "\nCheck that the process which hosts it is alive."))));
      }
    });
  }

  void write(Mailboxes& mailboxes) {
    const std::unique_ptr<DetachableThread> reader = start(&Impl::read);
    std::unique_lock lock(mutex);
    while (true) {
      changed_.wait(lock, [&] { return !tasks_.empty() || ending; });
      if (tasks_.empty()) {
        break;
      }
      const Task task = std::move(tasks_.front());
      tasks_.pop_front();
      is_writing_ = true;
      lock.unlock();
      task(mailboxes);
      lock.lock();
      is_writing_ = false;
    }
    if (!has_failed) {
      lock.unlock();
      sign_off(mailboxes, *reader);
    }
  }

  void fail(const std::exception_ptr& why) {
    const std::scoped_lock lock(mutex);
    has_failed = true;
    tasks_.clear();
    end(why);
  }

  // The mutex is held for these.

  void add(Task task) {
    if (!ending) {
      tasks_.push_back(std::move(task));
      changed_.notify_all();
    }
  }

  void deliver(std::uint32_t channel, Mail mail) {
    if (!retired.contains(channel)) {
      inboxes[channel].push_back(std::move(mail));
    }
  }

  void end(const std::exception_ptr& why) {
    if (!ending) {
      ending = why;
    }
    changed_.notify_all();
  }

  void look_at_notice(Clock::time_point since) {
    if (notice.seen < since && !std::exchange(is_looking_, true)) {
      add([this](Mailboxes& mailboxes) { look(mailboxes); });
    }
  }

  void throw_if_ended() const {
    const bool is_outliving = outlives_leader && leader && departed.contains(*leader);
    if (ending && !is_outliving) {
      std::rethrow_exception(ending);
    }
  }

  void drop_tasks() { tasks_.clear(); }
  [[nodiscard]] bool is_idle() const { return has_failed || (tasks_.empty() && !is_writing_); }

  const MemberId id = fresh_id();
  std::mutex mutex;
  std::map<std::uint32_t, std::deque<Mail>> inboxes;
  std::map<MemberId, Bytes> unfinished;
  std::set<std::uint32_t> retired;
  std::optional<MemberId> leader;
  bool outlives_leader = false;
  bool is_abandoned = false;
  std::set<MemberId> followers;
  std::set<MemberId> awaited;  ///< the followers that are not written off
  std::set<MemberId> departed;
  Notice notice;
  std::exception_ptr ending;  ///< why no more mail will come
  bool has_failed = false;

 private:
  void read(Mailboxes& mailboxes) {
    while (true) {
      std::vector<Frame> frames = mailboxes.collect();
      const std::scoped_lock lock(mutex);
      for (Frame& frame : frames) {
        sort(frame);
      }
      if (stop_reading_ || has_failed) {
        return;
      }
    }
  }

  void sort(Frame& frame) {
    if (departed.contains(frame.from)) {
      return;  // it was replaced, and has come back to life
    }
    if (frame.kind == Frame::Kind::goodbye) {
      note_departure(frame.from);
      return;
    }
    Bytes& bytes = unfinished[frame.from];
    bytes.insert(bytes.end(), frame.bytes.begin(), frame.bytes.end());
    if (frame.kind == Frame::Kind::last_part) {
      deliver(frame.channel, {frame.from, std::move(bytes)});
      unfinished.erase(frame.from);
    }
  }

  void note_departure(MemberId member) {
    departed.insert(member);
    followers.erase(member);
    awaited.erase(member);
    changed_.notify_all();
    if (member == leader) {
      tasks_.clear();
      end(std::make_exception_ptr(Failure("trainer rank 0 has left; make a new World everywhere")));
    } else if (!leader && ending) {
      left_while_closing_.push_back(member);
    } else if (!leader) {
      add([member](Mailboxes& mailboxes) { mailboxes.clear(member); });  // of what came too late
    }
  }

  void look(Mailboxes& mailboxes) {
    const Clock::time_point asked = Clock::now();
    const std::optional<MemberId> owner = mailboxes.read_notice();
    std::unique_lock lock(mutex);
    notice = {owner, asked};
    is_looking_ = false;
    if (outlives_leader && leader && owner && owner != leader &&
        !std::exchange(is_abandoned, true)) {
      const MemberId replaced = *leader;
      lock.unlock();
      mailboxes.presume_gone(replaced);
    }
  }

  /// A follower's goodbye is its last use of the store, which may be gone a moment later. Once a
  /// leader has been replaced, nobody would read a goodbye, and each side clears up after the
  /// other.
  void sign_off(Mailboxes& mailboxes, const DetachableThread& reader) {
    std::unique_lock lock(mutex);
    const std::set<MemberId> to_tell = followers;
    const std::optional<MemberId> last_to_tell = leader;
    const auto part_from = is_abandoned ? &Mailboxes::clear : &Mailboxes::say_goodbye;
    lock.unlock();
    for (const MemberId follower : to_tell) {
      (mailboxes.*part_from)(follower);
    }

    lock.lock();
    changed_.wait_for(lock, kLinger, [&] { return awaited.empty() || is_abandoned || has_failed; });
    stop_reading_ = true;
    lock.unlock();
    // One who clears this mailbox may take a ring away.
    const Clock::time_point limit = Clock::now() + kLinger;
    do {
      mailboxes.ring(id);
    } while (!reader.finish_by(Clock::now() + kNoticeInterval) && Clock::now() < limit);
    lock.lock();
    const std::vector<MemberId> gone = left_while_closing_;
    lock.unlock();
    mailboxes.clear(id);
    for (const MemberId member : gone) {
      mailboxes.clear(member);
    }
    if (last_to_tell) {
      (mailboxes.*part_from)(*last_to_tell);
    }
  }

  Clients clients_;
  std::string name_;
  std::condition_variable changed_;
  std::deque<Task> tasks_;
  std::vector<MemberId> left_while_closing_;  ///< whose mailboxes no task could clear any more
  bool is_writing_ = false;
  bool is_looking_ = false;
  bool stop_reading_ = false;
};

PostOffice::PostOffice(Clients clients, std::string name)
    : impl_(std::make_shared<Impl>(std::move(clients), std::move(name))) {
  closing_.emplace([impl = impl_, writer = std::shared_ptr(impl_->start(&Impl::write))] {
    std::unique_lock lock(impl->mutex);
    impl->end(std::make_exception_ptr(Failure("this process is exiting")));
    lock.unlock();
    if (!writer->finish_by(Clock::now() + kClosingLimit)) {
      impl->fail(nullptr);  // by the time that the store answers, another World may be using it
    }
  });
}

PostOffice::~PostOffice() = default;

MemberId PostOffice::id() const { return impl_->id; }

void PostOffice::send(MemberId to, std::uint32_t channel, Bytes bytes) {
  const std::scoped_lock lock(impl_->mutex);
  if (impl_->departed.contains(to)) {
    return;
  }
  if (impl_->has_failed) {
    impl_->throw_if_ended();
  }
  impl_->add([to, channel, bytes = std::move(bytes)](Mailboxes& mailboxes) {
    mailboxes.send(to, channel, bytes);
  });
}

void PostOffice::keep(std::uint32_t channel, Bytes bytes) {
  const std::scoped_lock lock(impl_->mutex);
  impl_->deliver(channel, {id(), std::move(bytes)});
}

std::optional<Mail> PostOffice::receive(std::uint32_t channel) {
  const std::scoped_lock lock(impl_->mutex);
  std::deque<Mail>& inbox = impl_->inboxes[channel];
  if (!inbox.empty()) {
    Mail mail = std::move(inbox.front());
    inbox.pop_front();
    return mail;
  }
  impl_->throw_if_ended();
  if (impl_->outlives_leader) {
    impl_->look_at_notice(Clock::now() - kNoticeInterval);
  }
  return std::nullopt;
}

void PostOffice::retire(std::uint32_t channel) {
  const std::scoped_lock lock(impl_->mutex);
  impl_->retired.insert(channel);
  impl_->inboxes.erase(channel);
}

bool PostOffice::flushed() const {
  const std::scoped_lock lock(impl_->mutex);
  return impl_->is_idle();
}

void PostOffice::follow(MemberId leader) {
  const std::scoped_lock lock(impl_->mutex);
  impl_->leader = leader;
  impl_->followers.clear();
  impl_->awaited.clear();
}

void PostOffice::outlive_leader() {
  const std::scoped_lock lock(impl_->mutex);
  impl_->outlives_leader = true;
}

void PostOffice::lead(MemberId follower) {
  const std::scoped_lock lock(impl_->mutex);
  if (!impl_->departed.contains(follower)) {
    impl_->followers.insert(follower);
    impl_->awaited.insert(follower);
  }
}

void PostOffice::write_off(MemberId follower) {
  const std::scoped_lock lock(impl_->mutex);
  impl_->awaited.erase(follower);
}

void PostOffice::dismiss(MemberId follower) {
  std::unique_lock lock(impl_->mutex);
  if (!impl_->departed.contains(follower)) {
    impl_->add([follower](Mailboxes& mailboxes) { mailboxes.say_goodbye(follower); });
  }
  lock.unlock();
  forget(follower);
}

void PostOffice::forget(MemberId follower) {
  const std::scoped_lock lock(impl_->mutex);
  impl_->followers.erase(follower);
  impl_->awaited.erase(follower);
  impl_->departed.erase(follower);
  impl_->unfinished.erase(follower);
}

void PostOffice::abandon(const std::string& why) {
  const std::scoped_lock lock(impl_->mutex);
  impl_->is_abandoned = true;
  impl_->drop_tasks();
  impl_->end(std::make_exception_ptr(Failure(why)));
}

bool PostOffice::is_abandoned() const {
  const std::scoped_lock lock(impl_->mutex);
  return impl_->is_abandoned;
}

bool PostOffice::has_left(MemberId member) const {
  const std::scoped_lock lock(impl_->mutex);
  return impl_->departed.contains(member);
}

std::vector<MemberId> PostOffice::departed() const {
  const std::scoped_lock lock(impl_->mutex);
  return {impl_->departed.begin(), impl_->departed.end()};
}

void PostOffice::put_up_notice() {
  const std::scoped_lock lock(impl_->mutex);
  impl_->add(&Mailboxes::put_up_notice);
}

void PostOffice::take_down_notice() {
  const std::scoped_lock lock(impl_->mutex);
  impl_->add(&Mailboxes::take_down_notice);
}

void PostOffice::blank_notice() {
  const std::scoped_lock lock(impl_->mutex);
  impl_->add(&Mailboxes::blank_notice);
}

Notice PostOffice::read_notice(Clock::time_point since) {
  const std::scoped_lock lock(impl_->mutex);
  impl_->look_at_notice(since);
  return impl_->notice;
}

void PostOffice::sweep(std::string folder) {
  const std::scoped_lock lock(impl_->mutex);
  impl_->add([folder = std::move(folder)](Mailboxes& mailboxes) { mailboxes.sweep(folder); });
}

}  // namespace weightcast::control
