// The file that `Options::trace` names, in the Trace Event format that Perfetto opens.
#pragma once

#include <fstream>
#include <string>

#include "base/backoff.hpp"
#include "protocol/messages.hpp"

namespace weightcast::update {

/// It is whole JSON after each attempt, so a job that dies leaves a trace that opens.
class Trace {
 public:
  /// Replaces the file. Throws UsageError if it cannot.
  explicit Trace(const std::string& path);

  /// Adds an attempt that has just ended, well or not. A full disk is logged, and fails no update.
  void add(const protocol::Request& request, const protocol::Outcome& outcome,
           const protocol::Team& team);

 private:
  std::string path_;
  std::ofstream file_;
  Clock::time_point start_ = Clock::now();
};

}  // namespace weightcast::update
