#include "base/log.hpp"

#include <pthread.h>
#include <spdlog/logger.h>
#include <spdlog/sinks/stdout_color_sinks.h>

#include <algorithm>
#include <atomic>
#include <cctype>
#include <cstdlib>
#include <deque>
#include <memory>
#include <mutex>
#include <optional>
#include <sstream>
#include <thread>
#include <utility>

#include "base/printable.hpp"

namespace weightcast::log {
namespace {

using Level = spdlog::level::level_enum;

/// Reads a setting such as `warn,weightcast=debug`. spdlog's own reader would apply it to all of
/// the host program's loggers.
Level level_in(std::string setting) {
  std::erase(setting, ' ');
  std::ranges::transform(setting, setting.begin(),
                         [](unsigned char it) { return std::tolower(it); });
  Level general = spdlog::level::info;
  std::optional<Level> own;
  std::istringstream entries(setting);
  for (std::string entry; std::getline(entries, entry, ',');) {
    const bool is_own = entry.starts_with("weightcast=");
    const std::string name = is_own ? entry.substr(entry.find('=') + 1) : entry;
    // spdlog takes a name that it does not know for "off".
    if (const Level level = spdlog::level::from_str(name);
        level != spdlog::level::off || name == "off") {
      (is_own ? own.emplace() : general) = level;
    }
  }
  return own.value_or(general);
}

/// It stays out of spdlog's registry, which is the host program's. It is never destroyed, since
/// threads and exit hooks may log while the process ends.
spdlog::logger& logger() {
  static auto* const instance = [] {
    auto made = std::make_unique<spdlog::logger>(
        "weightcast", std::make_shared<spdlog::sinks::stderr_color_sink_mt>());
    const char* setting = std::getenv("SPDLOG_LEVEL");
    made->set_level(level_in(setting != nullptr ? setting : ""));
    return made.release();
  }();
  return *instance;
}

void write_to_stderr(const Line& line) {
  logger().log(line.time, {}, line.is_warning ? spdlog::level::warn : spdlog::level::debug,
               line.message);
}

/// The queue between the threads that log and the handler. Its thread exists only while there are
/// lines, so a quiet process has no extra thread, and a forked child has none to restart.
class LogForwarder {
 public:
  using Steady = std::chrono::steady_clock;

  /// It is never destroyed, for the same reason as the logger.
  static LogForwarder& instance() {
    static auto* const made = new LogForwarder;
    [[maybe_unused]] static const int registered = pthread_atfork(
        [] { made->mutex_.lock(); }, [] { made->mutex_.unlock(); }, [] { made->reset_in_child(); });
    return *made;
  }

  /// Returns false if there is no handler.
  bool offer(const Line& line) {
    const std::scoped_lock lock(mutex_);
    if (!handler_) {
      return false;
    }
    if (lines_.size() < kMaxQueuedLines) {
      lines_.push_back(line);
    } else {
      ++dropped_;
    }
    if (!is_busy_) {
      // If no thread can be started, the line stays queued and the next line tries again.
      std::thread([this] { deliver(); }).detach();
      busy_since_ = Steady::now();
      is_busy_ = true;
    }
    return true;
  }

  Handler replace(Handler handler) {
    auto other = handler ? std::make_shared<const Handler>(std::move(handler)) : nullptr;
    std::deque<Line> undelivered;
    {
      const std::scoped_lock lock(mutex_);
      handler_.swap(other);
      while (!handler_ && has_next()) {
        undelivered.push_back(take_next());
      }
    }
    std::ranges::for_each(undelivered, write_to_stderr);
    return other ? *other : nullptr;
  }

  /// It polls, because a condition variable that had waiters at a fork is unusable in the child.
  void await_idle(Steady::time_point deadline) const {
    while (is_busy_ && Steady::now() < deadline) {
      std::this_thread::sleep_for(std::chrono::microseconds(100));
    }
  }

  [[nodiscard]] Steady::time_point busy_since() const { return busy_since_; }

 private:
  [[nodiscard]] bool has_next() const { return !lines_.empty() || dropped_ > 0; }

  Line take_next() {
    if (lines_.empty()) {
      return {true,
              text(std::exchange(dropped_, 0),
                   " lines of weightcast's log were dropped, because they came faster than the "
                   "log's handlers took them"),
              std::chrono::system_clock::now()};
    }
    Line line = std::move(lines_.front());
    lines_.pop_front();
    return line;
  }

  void deliver() noexcept {
    std::unique_lock lock(mutex_);
    try {
      while (has_next()) {
        const Line line = take_next();
        std::shared_ptr<const Handler> handler = handler_;
        lock.unlock();
        try {
          (*handler)(line);
        } catch (const std::exception&) {
          write_to_stderr(line);
        }
        handler.reset();  // before locking, since destroying a Python handler waits for the GIL
        lock.lock();
      }
    } catch (const std::exception&) {
      // There is no memory for the line, and nowhere else to say so.
    }
    is_busy_ = false;
  }

  /// The queued lines are the parent's to deliver, and the child has no thread yet.
  void reset_in_child() {
    lines_.clear();
    dropped_ = 0;
    is_busy_ = false;
    mutex_.unlock();
  }

  std::mutex mutex_;  // never held while the handler runs
  std::shared_ptr<const Handler> handler_;
  std::deque<Line> lines_;
  std::size_t dropped_ = 0;
  std::atomic<bool> is_busy_ = false;
  std::atomic<Steady::time_point> busy_since_;
};

void write(bool is_warning, std::string_view message) noexcept {
  try {
    const Line line{is_warning, printable(message), std::chrono::system_clock::now()};
    if (!LogForwarder::instance().offer(line)) {
      write_to_stderr(line);
    }
  } catch (const std::exception&) {
    // There is no memory for the line or its thread, and nowhere else to say so.
  }
}

}  // namespace

void debug(std::string_view message) noexcept { write(false, message); }
void warn(std::string_view message) noexcept { write(true, message); }

Handler forward_to(Handler handler) { return LogForwarder::instance().replace(std::move(handler)); }

void flush(std::chrono::milliseconds timeout) {
  LogForwarder::instance().await_idle(LogForwarder::Steady::now() + timeout);
}

void flush_unless_stuck(std::chrono::milliseconds timeout) {
  const LogForwarder& forwarder = LogForwarder::instance();
  forwarder.await_idle(forwarder.busy_since() + timeout);
}

}  // namespace weightcast::log
