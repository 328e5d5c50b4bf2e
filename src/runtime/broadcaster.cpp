// The public API of a job. It checks that each call suits the rank, and that calls do not overlap.
#include "weightcast/broadcaster.hpp"

#include <algorithm>
#include <atomic>
#include <utility>

#include "base/fork_safe.hpp"
#include "base/log.hpp"
#include "base/text.hpp"
#include "binding/user_code.hpp"
#include "runtime/background.hpp"
#include "runtime/pending.hpp"
#include "runtime/update.hpp"

namespace weightcast {
namespace {

using Kind = commit::CallKind;

/// Sets `flag` for its lifetime, and throws UsageError if it is already set.
class Exclusive {
 public:
  Exclusive(std::atomic<bool>& flag, const char* refusal) : flag_(flag) {
    if (flag_.exchange(true)) {
      throw UsageError(refusal);
    }
  }
  Exclusive(const Exclusive&) = delete;
  Exclusive& operator=(const Exclusive&) = delete;
  ~Exclusive() { flag_ = false; }

 private:
  std::atomic<bool>& flag_;
};

commit::Request partial_update(Version version, std::vector<std::string> only) {
  std::ranges::sort(only);  // ranks may list one subset in different orders
  return {.version = version, .subset = std::move(only)};
}

void notify(int rank, const auto& callback, const auto& news) {
  try {
    run_user_code(rank, [&] { callback(news); }, "an observer of serve()");
  } catch (const HookError& error) {
    log::warn(error.what());
  }
}

}  // namespace

class Broadcaster::Impl : public std::enable_shared_from_this<Impl> {
 public:
  Impl(std::shared_ptr<World::Backend> world, std::optional<Trainer> trainer,
       std::optional<Rollout> rollout, const Options& options)
      : world_(std::move(world)),
        world_turn_(world_->has_broadcaster,
                    "this World already has a Broadcaster; destroy it, or make a second World"),
        job_(*world_, std::move(trainer), std::move(rollout), options) {}

  [[nodiscard]] runtime::Job& job() { return job_; }

  Report send(commit::Request request, std::function<void()> work = {}) {
    const std::unique_ptr<Exclusive> turn = take_turn_to_send();
    return send_in_turn(std::move(request), std::move(work));
  }

  PendingUpdate send_async(commit::Request request) {
    std::unique_ptr<Exclusive> turn = take_turn_to_send();
    check_can_overlap();
    ++ticket_;
    auto pending = std::make_unique<PendingUpdate::State>();
    auto call = std::make_unique<runtime::Call>(job_, std::move(request));
    call->take_head_start(std::bind_front(&PendingUpdate::State::free_source, pending.get()));
    pending->thread = std::thread([self = shared_from_this(), turn = std::move(turn),
                                   call = std::move(call), state = pending.get()]() mutable {
      try {
        const runtime::BackgroundScope background;
        state->report = self->take_part(*call);
      } catch (...) {
        state->failure = std::current_exception();
      }
      // Whoever sees that the update is done may begin the next one, or make a new Broadcaster.
      call.reset();
      turn.reset();
      self.reset();
      state->finish();
    });
    return PendingUpdate(std::move(pending));
  }

  void leave() {
    const std::unique_ptr<Exclusive> turn = take_turn();
    job_.leave();
  }

  [[nodiscard]] Ticket ticket() const { return ticket_; }

  [[nodiscard]] std::unique_ptr<Exclusive> take_turn_to_receive() {
    if (job_.sender()) {
      throw UsageError("a trainer rank calls update(), which also receives if it has both roles");
    }
    return take_turn();
  }

  /// Throws unless the rank is in an engine.
  [[nodiscard]] receiver::Receiver& rollout() {
    if (!job_.receiver()) {
      throw UsageError("this rank has no Rollout, and so no gate and nothing to put to sleep");
    }
    return *job_.receiver();
  }

  [[nodiscard]] runtime::FleetChanges& fleet_changes() {
    if (!job_.coordinator_state()) {
      throw UsageError(
          "only the first trainer rank knows the job's engines; make this call on that rank");
    }
    return job_.coordinator_state()->changes;
  }

  Report catch_up() {
    const std::unique_ptr<Exclusive> turn = take_turn_to_send();
    return send_in_turn({.version = job_.sender()->committed.version(), .is_catch_up = true});
  }

  void serve(const Observer& observer, const std::stop_token& stop) {
    const auto report_error = [&](const Error& error) {
      if (observer.on_error) {
        notify(job_.rank(), observer.on_error, error);
      } else {
        log::warn(text("an update failed: ", error.what()));
      }
    };
    const runtime::BackgroundScope background;
    while (!stop.stop_requested()) {
      try {
        const std::optional<Report> report = runtime::receive(job_, stop);
        if (!report) {
          return;
        }
        if (observer.on_update && !report->is_check) {
          notify(job_.rank(), observer.on_update, *report);
        }
      } catch (const Error& error) {
        report_error(error);
      } catch (const std::exception& error) {  // out of memory or threads
        job_.receiver()->engine.close();
        report_error(
            ClosedError(text("rank ", job_.rank(), " takes no more updates: ", error.what())));
        return;
      }
    }
  }

 private:
  Report send_in_turn(commit::Request request, std::function<void()> work = {}) {
    ++ticket_;
    runtime::Call call(job_, std::move(request), std::move(work));
    return take_part(call);
  }

  Report take_part(runtime::Call& call) {
    return runtime::send(job_, call, [&](Ticket attempt) { ticket_ = attempt; });
  }

  std::unique_ptr<Exclusive> take_turn_to_send() {
    if (!job_.sender()) {
      throw UsageError(
          "update(), check() and together() are for trainer ranks; call receive() or serve()");
    }
    return take_turn();
  }

  void check_can_overlap() const {
    if (job_.sender()->source.streams()) {
      throw UsageError("a Stream is read on the calling thread, so send it with update()");
    }
    if (job_.transport() == Transport::nccl && job_.options().transport != Transport::nccl) {
      throw UsageError(
          "update_async() would run NCCL beside the trainer's own collectives, which can deadlock; "
          "use staged mode, or name a transport in the options, such as ucx");
    }
  }

  std::unique_ptr<Exclusive> take_turn() {
    return std::make_unique<Exclusive>(
        busy_, "this Broadcaster is already in update(), receive() or serve()");
  }

  std::shared_ptr<World::Backend> world_;
  Exclusive world_turn_;
  runtime::Job job_;
  std::atomic<bool> busy_ = false;
  std::atomic<Ticket> ticket_ = 0;  // for any thread to read
};

Broadcaster::Broadcaster(const World& world, Trainer trainer, const Options& options)
    : impl_(make_fork_safe<Impl>(world.backend_, std::move(trainer), std::nullopt, options)) {}

Broadcaster::Broadcaster(const World& world, Rollout rollout, const Options& options)
    : impl_(make_fork_safe<Impl>(world.backend_, std::nullopt, std::move(rollout), options)) {}

Broadcaster::Broadcaster(const World& world, Trainer trainer, Rollout rollout,
                         const Options& options)
    : impl_(make_fork_safe<Impl>(world.backend_, std::move(trainer), std::move(rollout), options)) {
}

Broadcaster::Broadcaster(Broadcaster&&) noexcept = default;
Broadcaster& Broadcaster::operator=(Broadcaster&&) noexcept = default;
Broadcaster::~Broadcaster() = default;

Report Broadcaster::update(Version version) { return impl_->send({.version = version}); }

Report Broadcaster::update(Version version, std::vector<std::string> only) {
  return impl_->send(partial_update(version, std::move(only)));
}

PendingUpdate Broadcaster::update_async(Version version) {
  return impl_->send_async({.version = version});
}

PendingUpdate Broadcaster::update_async(Version version, std::vector<std::string> only) {
  return impl_->send_async(partial_update(version, std::move(only)));
}

void Broadcaster::check() { impl_->send({.kind = Kind::check}); }

void Broadcaster::together(const std::function<void()>& work) {
  impl_->send({.kind = Kind::together}, work);
}

Report Broadcaster::update_paused(Version version, std::optional<std::vector<std::string>> only) {
  commit::Request request =
      only ? partial_update(version, std::move(*only)) : commit::Request{.version = version};
  request.resumes_servers = false;
  return impl_->send(std::move(request));
}

void Broadcaster::resume_servers() { impl_->send({.kind = Kind::resume_servers}); }

Report Broadcaster::catch_up() { return impl_->catch_up(); }

Fleet Broadcaster::fleet() const { return impl_->fleet_changes().fleet(); }

void Broadcaster::add_server(Server server) {
  impl_->fleet_changes().add_server(std::move(server));
}

void Broadcaster::remove_server(int engine) { impl_->fleet_changes().remove_server(engine); }

Ticket Broadcaster::ticket() const { return impl_->ticket(); }

std::optional<Report> Broadcaster::receive(const std::stop_token& stop, Ticket after) {
  const std::unique_ptr<Exclusive> turn = impl_->take_turn_to_receive();
  return runtime::receive(impl_->job(), stop, after);
}

std::jthread Broadcaster::serve(Observer observer) {
  return std::jthread([impl = impl_, turn = impl_->take_turn_to_receive(),
                       observer = std::move(observer)](const std::stop_token& stop) mutable {
    impl->serve(observer, stop);
    turn.reset();  // before `impl`, which holds its flag
  });
}

void Broadcaster::serve(const Observer& observer, const std::stop_token& stop) {
  const std::shared_ptr<Impl> impl = impl_;  // an observer may destroy this Broadcaster
  const std::unique_ptr<Exclusive> turn = impl->take_turn_to_receive();
  impl->serve(observer, stop);
}

void Broadcaster::install(Ticket after) {
  const std::unique_ptr<receiver::EngineThread>& engine_thread = impl_->rollout().engine_thread;
  if (!engine_thread) {
    throw UsageError("install() needs staged mode, and a Rollout with `installs_on_request`");
  }
  engine_thread->work_for(after + 1);
}

void Broadcaster::leave() { impl_->leave(); }

void Broadcaster::sleep(int level) { impl_->rollout().sleep.sleep(level); }

void Broadcaster::wake_up(const std::vector<std::string>& tags) {
  impl_->rollout().sleep.wake_up(tags);
}

void Broadcaster::forget_delta_base() {
  impl_->rollout().has_lost_delta_base = true;
  impl_->rollout().has_lost_untrained = true;
}

void Broadcaster::release() { impl_->job().release(); }

Gate Broadcaster::gate() const { return impl_->rollout().engine.gate(); }

Transport Broadcaster::transport() const { return impl_->job().transport(); }

}  // namespace weightcast
