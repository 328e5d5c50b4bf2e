// Carries out the coordinator's orders for servers, each step on all servers at once.
#pragma once

#include <cstdint>
#include <functional>
#include <list>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "base/detachable_thread.hpp"
#include "runtime/progress_thread.hpp"
#include "weightcast/server.hpp"

namespace weightcast::runtime {

/// Throws UsageError if the server lacks a hook that it needs.
void check_hooks(const Server& server);

/// The pool makes no decisions. It reports failures to the coordinator, which drops the server or
/// ends the attempt. A step that an attempt has already taken is not repeated when it starts over.
class ServerPool {
 public:
  /// `progress` is the coordinator's, and must outlive this. Throws UsageError for a server whose
  /// engine is not in the job.
  ServerPool(std::vector<Server> servers, ProgressThread& progress, Seconds timeout);

  [[nodiscard]] bool empty() const { return handles_.empty(); }
  /// Call these two between attempts. Neither runs a server's `retire` hook.
  void add(std::shared_ptr<const Server> server);
  void forget(int engine);

  void begin_attempt();
  void inspect(const commit::Request& request);
  void pause();
  /// Returns at once. `watch` must then be called now and then, to report a request that fails.
  void start_receiving(Ticket after, bool is_check);
  void watch();
  void finish(const commit::Request& request);
  void resume(const commit::Request& request);
  /// Throws EngineError if a server that should resume does not.
  void recover(const commit::RecoverServers& order);
  /// Retires the servers that the coordinator has dropped.
  void follow_view();

 private:
  enum class Step : std::uint8_t {
    none,
    inspect,
    pause,
    receive,
    collect,
    finish,
    set_version,
    abandon,
    resume
  };
  using Hook = std::function<bool(const Server&)>;

  struct Handle {
    std::shared_ptr<const Server> server;
    bool takes_part = true;  // in this attempt
    Step step = Step::none;  // the last that was started in this attempt
    bool was_generating = false;
    bool was_paused = false;  // by this attempt
    // A request to resume holds this. One that has timed out may still take effect, so the server
    // does not count as paused until that request has ended.
    std::shared_ptr<std::mutex> resuming = std::make_shared<std::mutex>();
    // These are for the request in progress, whose thread may outlive the pool.
    const char* doing = "";
    Clock::time_point awaited_since = {};
    std::optional<DetachableThread> request = std::nullopt;
    std::shared_ptr<bool> result = {};
  };

  /// Does nothing to a server that takes no part.
  static void start(Handle& handle, Step step, const char* doing, Hook hook);
  static void start_recovery_step(Handle& handle, const commit::RecoverServers& order);
  /// Starts a step where it is due, waits for it, and reports the failures together.
  void run(Step step, const char* doing, const Hook& hook);
  [[nodiscard]] bool is_idle() const;
  /// Gives the failure of a request that has ended, or that has been awaited for too long.
  [[nodiscard]] std::optional<commit::ServerFailure> collect(Handle& handle,
                                                             bool keeps_deadline) const;
  [[nodiscard]] std::vector<commit::ServerFailure> collect(bool keeps_deadlines);
  /// Waits for all requests.
  [[nodiscard]] std::vector<commit::ServerFailure> await();
  void report(const std::vector<commit::ServerFailure>& failures);

  std::list<Handle> handles_;
  ProgressThread& progress_;
  Seconds timeout_;
  // The view's epoch at this attempt's last `follow_view`.
  std::optional<membership::Epoch> followed_;
};

}  // namespace weightcast::runtime
