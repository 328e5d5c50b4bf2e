// What one rank did and when, for a trace.
#pragma once

#include <cstdint>
#include <string_view>
#include <utility>
#include <vector>

#include "base/backoff.hpp"
#include "commit/messages.hpp"

namespace weightcast::runtime {

/// For the thread that takes the update. It records nothing unless it is switched on.
class Timeline {
 public:
  /// Records its own lifetime. `name` must outlive it.
  class Scope {
   public:
    Scope(Timeline& timeline, std::string_view name, std::int64_t bytes = 0)
        : timeline_(timeline), name_(name), bytes_(bytes), begin_(timeline.now()) {}
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;
    ~Scope() {
      if (timeline_.is_on_) {
        timeline_.spans_.push_back({std::string(name_), begin_, timeline_.now(), bytes_});
      }
    }

   private:
    Timeline& timeline_;
    std::string_view name_;
    std::int64_t bytes_;
    double begin_;
  };

  void switch_on() { is_on_ = true; }

  /// The spans since the last call, relative to this moment.
  [[nodiscard]] std::vector<commit::Span> take() {
    const double origin = now();
    for (commit::Span& span : spans_) {
      span.begin -= origin;
      span.end -= origin;
    }
    return std::exchange(spans_, {});
  }

 private:
  [[nodiscard]] double now() const { return Seconds(Clock::now() - start_).count(); }

  bool is_on_ = false;
  Clock::time_point start_ = Clock::now();
  std::vector<commit::Span> spans_;
};

}  // namespace weightcast::runtime
