// The library's log. It goes to standard error, where SPDLOG_LEVEL sets how much is shown, unless
// the Python package has it forwarded to `logging`.
#pragma once

#include <chrono>
#include <cstddef>
#include <functional>
#include <string>
#include <string_view>

// spdlog stays behind these functions: some LibTorch builds bundle a clashing copy of {fmt}.
namespace weightcast::log {

void debug(std::string_view message) noexcept;
void warn(std::string_view message) noexcept;

struct Line {
  bool is_warning = false;
  std::string message;
  std::chrono::system_clock::time_point time;
};

using Handler = std::function<void(const Line&)>;

/// How many lines may wait for a handler. Further ones are dropped, and a warning counts them.
inline constexpr std::size_t kMaxQueuedLines = 4096;

/// Sends the lines of all levels to `handler`, and returns the handler that it replaces.
///
/// The handler runs on a thread of its own, so a thread that logs never waits for it. If it throws,
/// that line goes to standard error. An empty handler restores standard error, which then also gets
/// the lines that are still queued.
Handler forward_to(Handler handler);

/// Waits until the handler has taken every line, or until `timeout` has passed.
void flush(std::chrono::milliseconds timeout);

/// Like `flush`, but counts `timeout` from when the handler became busy. Repeated calls therefore
/// wait only once for a handler that is stuck.
void flush_unless_stuck(std::chrono::milliseconds timeout);

}  // namespace weightcast::log
