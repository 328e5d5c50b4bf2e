#include "runtime/server_pool.hpp"

#include <algorithm>

#include "base/log.hpp"
#include "base/text.hpp"

namespace weightcast::runtime {
namespace {

using commit::CallKind;
using commit::ServerFailure;

/// Calls a hook that may be missing, and that returns nothing.
bool call_if_given(const auto& hook, const auto&... arguments) {
  if (hook) {
    hook(arguments...);
  }
  return true;
}

}  // namespace

void check_hooks(const Server& server) {
  if (!server.receive) {
    throw UsageError(text("the server '", server.name, "' needs a `receive` hook"));
  }
}

ServerPool::ServerPool(std::vector<Server> servers, ProgressThread& progress, Seconds timeout)
    : progress_(progress), timeout_(timeout) {
  auto unclaimed = progress.with_protocol(
      [](commit::RankProtocol& it) { return it.coordinator().members().standings(); });
  for (Server& server : servers) {
    check_hooks(server);
    if (unclaimed.erase(server.engine) == 0) {
      throw UsageError(text("the server '", server.name, "' names engine ", server.engine,
                            ", which has not joined or belongs to another server; give it the "
                            "number with which its workers joined"));
    }
    handles_.emplace_back().server = std::make_shared<Server>(std::move(server));
  }
}

void ServerPool::add(std::shared_ptr<const Server> server) {
  handles_.emplace_back().server = std::move(server);
}

void ServerPool::forget(int engine) {
  handles_.remove_if([&](const Handle& it) { return it.server->engine == engine; });
}

void ServerPool::begin_attempt() {
  followed_.reset();
  for (Handle& handle : handles_) {
    handle.step = Step::none;
    handle.was_paused = false;
    handle.request.reset();
  }
}

void ServerPool::inspect(const commit::Request& request) {
  if (request.kind == CallKind::resume_servers) {
    run(Step::inspect, "resume", [](const Server& it) { return call_if_given(it.check_whole); });
    return;
  }
  run(Step::inspect, "get ready", [is_partial = request.subset.has_value()](const Server& it) {
    return !it.inspect || it.inspect(is_partial);
  });
}

void ServerPool::pause() {
  run(Step::pause, "pause", [](const Server& it) { return call_if_given(it.pause); });
}

void ServerPool::start_receiving(Ticket after, bool is_check) {
  follow_view();
  progress_.check();
  for (Handle& handle : handles_) {
    if (handle.step < Step::receive) {
      start(handle, Step::receive, is_check ? "take part in the check" : "receive",
            [=](const Server& it) { return call_if_given(it.receive, after, is_check); });
    }
  }
}

void ServerPool::watch() {
  if (std::ranges::count(handles_, Step::receive, &Handle::step) > 0) {
    report(collect(/*keeps_deadlines=*/false));
  }
}

void ServerPool::finish(const commit::Request& request) {
  for (Handle& handle : handles_) {
    handle.step = Step::collect;
  }
  report(await());
  if (request.kind == CallKind::update) {
    run(Step::finish, "finish the update",
        [](const Server& it) { return call_if_given(it.finish); });
    run(Step::set_version, "take the version", [version = request.version](const Server& it) {
      return call_if_given(it.set_version, version);
    });
  }
}

void ServerPool::resume(const commit::Request& request) {
  run(Step::resume, "resume", [wakes = request.kind == CallKind::resume_servers](const Server& it) {
    return call_if_given(wakes && it.wake ? it.wake : it.resume);
  });
}

/// Each server recovers independently, so that an unresponsive server keeps no other paused.
void ServerPool::recover(const commit::RecoverServers& order) {
  for (Handle& handle : handles_) {
    handle.step = Step::collect;  // so that a resume cannot overtake a pending pause
    handle.awaited_since = Clock::now();
  }
  std::optional<ServerFailure> not_resumed;
  for (const Backoff backoff;; backoff.pause()) {
    follow_view();
    for (Handle& handle : handles_) {
      const std::optional<ServerFailure> failure = collect(handle, /*keeps_deadline=*/true);
      if (failure && handle.step == Step::abandon) {
        log::warn(failure->message);
        handle.was_paused = false;  // and so gets no further step
      } else if (failure && handle.step == Step::resume) {
        not_resumed = not_resumed.value_or(*failure);
      } else if (handle.was_paused && !handle.request) {
        start_recovery_step(handle, order);
      }
    }
    if (is_idle()) {
      break;
    }
  }
  if (not_resumed) {
    throw EngineError(-1, not_resumed->message);
  }
}

void ServerPool::start_recovery_step(Handle& handle, const commit::RecoverServers& order) {
  if (handle.step == Step::collect) {
    start(handle, Step::abandon, "abandon the update",
          [order](const Server& it) { return !it.abandon || it.abandon(order.is_written); });
  } else if (handle.step == Step::abandon && order.may_resume && handle.was_generating &&
             *handle.result) {
    start(handle, Step::resume, "resume",
          [](const Server& it) { return call_if_given(it.resume); });
  }
}

void ServerPool::follow_view() {
  const auto standings = progress_.with_protocol([&](commit::RankProtocol& protocol) {
    const membership::MemberList& members = protocol.coordinator().members();
    const bool is_new = std::exchange(followed_, members.view().epoch) != members.view().epoch;
    return is_new ? std::optional(members.standings()) : std::nullopt;
  });
  if (!standings) {
    return;
  }
  handles_.remove_if([&](Handle& handle) {
    if (const auto found = standings->find(handle.server->engine); found != standings->end()) {
      handle.takes_part = !found->second.is_set_aside;
      return false;
    }
    log::warn(text("going on without ", handle.server->name));
    const DetachableThread retiring([server = handle.server, resuming = handle.resuming] {
      // A resume that is still running would undo `retire`, so `retire` runs again once it has
      // ended.
      if (!std::unique_lock(*resuming, std::try_to_lock)) {
        const DetachableThread again([server, resuming] {
          const std::scoped_lock lock(*resuming);
          call_if_given(server->retire);
        });
      }
      call_if_given(server->retire);
    });
    return true;
  });
}

void ServerPool::start(Handle& handle, Step step, const char* doing, Hook hook) {
  if (!handle.takes_part) {
    return;
  }
  handle.step = step;
  handle.doing = doing;
  handle.awaited_since = Clock::now();
  handle.was_paused |= step == Step::pause;
  handle.result = std::make_shared<bool>();
  handle.request.emplace([server = handle.server, result = handle.result,
                          resuming = handle.resuming, step, hook = std::move(hook)] {
    std::unique_lock lock(*resuming, std::defer_lock);
    if (step == Step::resume) {
      lock.lock();
    } else if (step == Step::pause) {
      const std::scoped_lock wait(*resuming);
    }
    *result = hook(*server);
  });
}

void ServerPool::run(Step step, const char* doing, const Hook& hook) {
  follow_view();
  progress_.check();
  if (std::ranges::any_of(handles_, [&](const Handle& it) { return it.step > step; })) {
    return;  // the attempt has started over
  }
  for (Handle& handle : handles_) {
    if (handle.step < step) {
      start(handle, step, doing, hook);
    }
  }
  report(await());
}

bool ServerPool::is_idle() const {
  return std::ranges::none_of(handles_, [](const Handle& it) { return it.request.has_value(); });
}

std::optional<ServerFailure> ServerPool::collect(Handle& handle, bool keeps_deadline) const {
  if (!handle.request) {
    return std::nullopt;
  }
  const Server& server = *handle.server;
  const Seconds limit =
      handle.step == Step::pause ? server.pause_timeout.value_or(timeout_) : timeout_;
  std::optional<ServerFailure> failure;
  try {
    if (handle.request->finish_by(Clock::now())) {
      handle.was_generating = handle.step == Step::inspect ? *handle.result : handle.was_generating;
    } else if (keeps_deadline && Clock::now() - handle.awaited_since >= limit) {
      failure = {server.engine,
                 text(server.name, " did not ", handle.doing, " within ", limit.count(),
                      " s; see whether it is alive, or raise Options.timeout")};
    } else {
      return std::nullopt;
    }
  } catch (const std::exception& error) {
    failure = {server.engine, text(server.name, " failed to ", handle.doing, ": ", error.what()),
               dynamic_cast<const UsageError*>(&error) == nullptr};
  }
  handle.request.reset();
  return failure;
}

std::vector<ServerFailure> ServerPool::collect(bool keeps_deadlines) {
  std::vector<ServerFailure> failures;
  for (Handle& handle : handles_) {
    if (std::optional<ServerFailure> failure = collect(handle, keeps_deadlines)) {
      failures.push_back(std::move(*failure));
    }
  }
  return failures;
}

std::vector<ServerFailure> ServerPool::await() {
  for (Handle& handle : handles_) {
    handle.awaited_since = Clock::now();
  }
  const std::function<void()> on_wait = progress_of(progress_);
  std::vector<ServerFailure> failures;
  for (const Backoff backoff;; backoff.pause()) {
    follow_view();  // nothing waits for a server that has been dropped meanwhile
    std::ranges::move(collect(/*keeps_deadlines=*/true), std::back_inserter(failures));
    if (is_idle()) {
      return failures;
    }
    try {
      on_wait();
    } catch (const Interrupted&) {
      report(failures);  // a start-over must not lose these failures
      throw;
    }
  }
}

void ServerPool::report(const std::vector<ServerFailure>& failures) {
  if (failures.empty()) {
    return;
  }
  progress_.with_protocol([&](commit::RankProtocol& protocol) {
    protocol.coordinator().hear_server_failures(failures, Clock::now());
    protocol.deliver_to_self(Clock::now());  // so that the caller's next check sees the decision
  });
}

}  // namespace weightcast::runtime
