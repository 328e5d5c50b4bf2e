// The file that `Options::trace` names, in the Trace Event format that Perfetto opens.
#pragma once

#include <cstdint>
#include <fstream>
#include <set>
#include <string>

#include "base/backoff.hpp"
#include "commit/messages.hpp"

namespace weightcast::runtime {

/// The file is valid JSON after each attempt, so the trace of a job that died can still be opened.
class Trace {
 public:
  /// Replaces the file. Throws UsageError if it cannot.
  explicit Trace(const std::string& path);

  /// Adds an attempt that has just ended, well or not. A full disk is logged, and fails no update.
  void add(const commit::Request& request, const commit::Outcome& outcome,
           const membership::View& view);

 private:
  /// Returns whether the events were written. If not, the file is unchanged.
  bool append(const std::string& events);

  std::string path_;
  std::ofstream file_;
  std::streamoff events_end_ = 0;  // where the closing brackets are
  Clock::time_point start_ = Clock::now();
  std::int64_t last_end_ = 0;  // of the last attempt, in microseconds from the start
  std::set<int> named_;        // ranks
};

}  // namespace weightcast::runtime
