// How a worker and job.py talk: through files, which reach every host of the simulated cluster.
#pragma once

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <condition_variable>
#include <cstdlib>
#include <filesystem>
#include <map>
#include <mutex>
#include <sstream>
#include <stdexcept>
#include <string>

namespace weightcast::soak {

/// All workers append to one file. A line has the time, the worker's number, and the event's
/// fields.
class Journal {
 public:
  Journal(const std::filesystem::path& folder, int worker)
      : file_(open((folder / "journal").c_str(), O_WRONLY | O_APPEND | O_CLOEXEC)),
        worker_(worker) {}

  void note(const auto&... fields) const {
    const std::chrono::duration<double> now = std::chrono::steady_clock::now().time_since_epoch();
    std::ostringstream stream;
    stream << std::fixed << now.count() << '\t' << worker_;
    ((stream << '\t' << fields), ...);
    std::string line = stream.str();
    std::ranges::replace(line, '\n', ' ');
    line += '\n';
    if (write(file_, line.data(), line.size()) < 0) {
      std::abort();
    }
  }

 private:
  int file_;
  int worker_;
};

/// The words `key=value` of a worker's first order.
class Settings {
 public:
  explicit Settings(const std::string& line) {
    std::istringstream words(line);
    for (std::string word; words >> word;) {
      const std::size_t equals = word.find('=');
      values_[word.substr(0, equals)] = word.substr(equals + 1);
    }
  }

  [[nodiscard]] bool has(const std::string& key) const { return values_.contains(key); }
  [[nodiscard]] const std::string& text(const std::string& key) const { return values_.at(key); }
  [[nodiscard]] int number(const std::string& key) const { return std::stoi(text(key)); }

 private:
  std::map<std::string, std::string> values_;
};

/// Catches an update once, at a chosen point. It then throws, exits, or holds on until let go.
class Trap {
 public:
  explicit Trap(const Journal& journal) : journal_(&journal) {}

  void set(const std::string& point, const std::string& action) {
    const std::scoped_lock lock(mutex_);
    point_ = point;
    action_ = action;
  }

  void let_go() {
    set("", "");
    changed_.notify_all();
  }

  void pass(const std::string& point) {
    std::unique_lock lock(mutex_);
    if (point != point_) {
      return;
    }
    point_.clear();
    journal_->note("trapped");
    if (action_ == "throw") {
      throw std::runtime_error("this engine rejects the tensor");
    }
    if (action_ == "exit") {
      std::exit(EXIT_SUCCESS);
    }
    changed_.wait(lock, [&] { return action_.empty(); });
  }

 private:
  const Journal* journal_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::string point_;
  std::string action_;
};

}  // namespace weightcast::soak
