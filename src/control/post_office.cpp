#include "control/post_office.hpp"

#include <algorithm>
#include <condition_variable>
#include <deque>
#include <map>
#include <mutex>
#include <set>
#include <utility>

#include "base/failure.hpp"
#include "base/text.hpp"
#include "control/errand.hpp"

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

  Impl(std::shared_ptr<c10d::Store> store, std::string name)
      : store_(std::move(store)), name_(std::move(name)) {}

  /// Runs `body` with a client of its own. What it throws ends the office.
  std::unique_ptr<Errand> start(void (Impl::*body)(Mailboxes&)) {
    return std::make_unique<Errand>([self = shared_from_this(), body] {
      try {
        Mailboxes mailboxes(*self->store_, self->name_, self->id);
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
    const std::unique_ptr<Errand> reader = start(&Impl::read);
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

  // The mutex is held for these four.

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

  [[nodiscard]] bool is_idle() const { return has_failed || (tasks_.empty() && !is_writing_); }

  const MemberId id = fresh_id();
  std::mutex mutex;
  std::map<std::uint32_t, std::deque<Mail>> inboxes;
  std::set<std::uint32_t> retired;
  std::optional<MemberId> leader;
  std::set<MemberId> followers;
  std::set<MemberId> departed;
  std::optional<MemberId> notice;
  std::exception_ptr ending;  ///< why no more mail will come
  bool has_failed = false;

 private:
  void read(Mailboxes& mailboxes) {
    std::map<MemberId, Bytes> unfinished;
    while (true) {
      std::vector<Frame> frames = mailboxes.collect();
      const std::scoped_lock lock(mutex);
      for (Frame& frame : frames) {
        if (frame.kind == Frame::Kind::goodbye) {
          note_departure(frame.from);
          continue;
        }
        Bytes& bytes = unfinished[frame.from];
        bytes.insert(bytes.end(), frame.bytes.begin(), frame.bytes.end());
        if (frame.kind == Frame::Kind::last_part) {
          deliver(frame.channel, {frame.from, std::exchange(bytes, {})});
        }
      }
      if (stop_reading_ || has_failed) {
        return;
      }
    }
  }

  void note_departure(MemberId member) {
    departed.insert(member);
    followers.erase(member);
    changed_.notify_all();
    if (member == leader) {
      tasks_.clear();
      end(std::make_exception_ptr(Failure("trainer rank 0 has left; make a new World everywhere")));
    }
  }

  /// A follower's goodbye is its last use of the store, which may be gone a moment later.
  void sign_off(Mailboxes& mailboxes, const Errand& reader) {
    std::unique_lock lock(mutex);
    const std::set<MemberId> to_tell = followers;
    const std::optional<MemberId> last_to_tell = leader;
    lock.unlock();
    for (const MemberId follower : to_tell) {
      mailboxes.say_goodbye(follower);
    }

    lock.lock();
    changed_.wait_for(lock, kLinger, [&] { return followers.empty() || has_failed; });
    stop_reading_ = true;
    lock.unlock();
    mailboxes.ring(id);
    reader.finish_by(Clock::now() + kLinger);
    mailboxes.silence_bell();
    if (last_to_tell) {
      mailboxes.say_goodbye(*last_to_tell);
    }
  }

  std::shared_ptr<c10d::Store> store_;
  std::string name_;
  std::condition_variable changed_;
  std::deque<Task> tasks_;
  bool is_writing_ = false;
  bool stop_reading_ = false;
};

PostOffice::PostOffice(std::shared_ptr<c10d::Store> store, std::string name)
    : impl_(std::make_shared<Impl>(std::move(store), std::move(name))) {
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
    std::rethrow_exception(impl_->ending);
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
  if (impl_->ending) {
    std::rethrow_exception(impl_->ending);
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
}

void PostOffice::lead(MemberId follower) {
  const std::scoped_lock lock(impl_->mutex);
  if (!impl_->departed.contains(follower)) {
    impl_->followers.insert(follower);
  }
}

bool PostOffice::has_left(MemberId follower) const {
  const std::scoped_lock lock(impl_->mutex);
  return impl_->departed.contains(follower);
}

void PostOffice::put_up_notice() {
  const std::scoped_lock lock(impl_->mutex);
  impl_->add(&Mailboxes::put_up_notice);
}

void PostOffice::take_down_notice() {
  const std::scoped_lock lock(impl_->mutex);
  impl_->add(&Mailboxes::take_down_notice);
}

std::optional<MemberId> PostOffice::read_notice() {
  const std::scoped_lock lock(impl_->mutex);
  if (impl_->is_idle()) {
    impl_->add([impl = impl_.get()](Mailboxes& mailboxes) {
      const std::optional<MemberId> seen = mailboxes.read_notice();
      const std::scoped_lock relock(impl->mutex);
      impl->notice = seen;
    });
  }
  return impl_->notice;
}

}  // namespace weightcast::control
