// The client interface for an inference server whose workers act only on request.
#pragma once

#include <functional>
#include <optional>
#include <string>

#include "weightcast/options.hpp"

namespace weightcast {

/// The first trainer rank's handle on one server, whose workers have joined the World as one
/// engine. The hooks are steps of the same two-phase commit that the workers vote in.
///
///   update           inspect, pause, receive, finish, set_version, resume
///   check            inspect, receive
///   resume_servers   check_whole, wake
///   a failed update  abandon, and then resume if no server was written to
///
/// In staged mode the workers are in `Broadcaster::serve()`, and receive between `inspect` and
/// `pause` with no request. A check then has no `receive` either.
///
/// Each step runs on all servers at once, on threads of the library's, and ends on all before the
/// next begins. A step that throws, or outlasts `Options::timeout`, fails the call with an
/// EngineError, or under `Options::min_engines` drops that server. A UsageError never drops one.
/// An EngineError from a worker's `target_ready` or `on_wait` counts as a step that failed. Every
/// hook but `receive` may be left out.
struct Server {
  std::string name;  ///< for messages: "vLLM at http://host:8000"
  int engine = 0;    ///< the number with which its workers joined

  /// Has each worker call `receive(stop, after)`, and returns when all have returned. The hook
  /// should not rethrow a worker's error, since the trainer learns of it through the protocol, with
  /// the right rank to blame. In staged mode, workers with `Rollout::installs_on_request` call
  /// `install(after)`, and others do nothing.
  std::function<void(Ticket after, bool is_check)> receive = {};

  /// Changes nothing, and throws unless the server can take the call. Returns whether the server is
  /// generating: a failed update resumes only those that were.
  std::function<bool(bool is_partial)> inspect = {};
  /// Returns once nothing reads the weights. The server may be paused already. It is not called
  /// while a `resume` or `wake` that has timed out is still running.
  std::function<void()> pause = {};
  /// Drops the server's caches.
  std::function<void()> finish = {};
  /// Sets the version that the server reports. By then, every server holds it.
  std::function<void(Version version)> set_version = {};
  std::function<void()> resume = {};

  /// Tidies up after a failure in `pause` or later, and never resumes. `is_written` says that the
  /// update may have changed weights. Returns false if the server must stay paused in any case, as
  /// when its weights are asleep.
  std::function<bool(bool is_written)> abandon = {};
  /// Throws if the server may have lost the last version that it was sent.
  std::function<void()> check_whole = {};
  /// Takes the place of `resume` in `resume_servers()`, for a server that must also wake a cache.
  std::function<void()> wake = {};
  /// Stops a server that has been dropped. Another step may still be running, and nobody waits.
  /// If that step resumes the server, this is called again once it has ended.
  std::function<void()> retire = {};

  /// Takes the place of `Options::timeout` for a `pause` that waits for requests to finish.
  std::optional<Seconds> pause_timeout = std::nullopt;
};

}  // namespace weightcast
