// The public face of a job: it checks that each call suits the rank, and comes in its turn.
#include "weightcast/broadcaster.hpp"

#include <algorithm>
#include <atomic>
#include <future>
#include <utility>

#include "base/log.hpp"
#include "base/text.hpp"
#include "binding/user_code.hpp"
#include "runtime/background.hpp"
#include "runtime/pending.hpp"
#include "runtime/update.hpp"

namespace weightcast {
namespace {

using Kind = commit::Request::Kind;

/// Holds a flag that only one may hold.
class Turn {
 public:
  Turn(std::atomic<bool>& flag, const char* refusal) : flag_(flag) {
    if (flag_.exchange(true)) {
      throw UsageError(refusal);
    }
  }
  Turn(const Turn&) = delete;
  Turn& operator=(const Turn&) = delete;
  ~Turn() { flag_ = false; }

 private:
  std::atomic<bool>& flag_;
};

/// A promise that one thread may keep any number of times.
class Signal {
 public:
  [[nodiscard]] std::shared_future<void> future() { return promise_.get_future(); }
  void give() {
    if (!std::exchange(is_given_, true)) {
      promise_.set_value();
    }
  }

 private:
  std::promise<void> promise_;
  bool is_given_ = false;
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

  Report send(commit::Request request, std::function<void()> errand = {}) {
    const std::unique_ptr<Turn> turn = take_turn_to_send();
    ++ticket_;
    std::unique_ptr<runtime::Call> validated = std::move(validated_);
    std::unique_ptr<runtime::Call> call;
    if (validated && request.kind == Kind::update &&
        validated->request().version == request.version &&
        validated->request().subset == request.subset) {
      call.swap(validated);
      call->become_update();
    } else {
      call = std::make_unique<runtime::Call>(job_, std::move(request), std::move(errand));
    }
    // Only `together()`, if it succeeds, may come between a validation and its update.
    if (validated && call->request().kind != Kind::errand) {
      validated.reset();
    }
    const Report report = runtime::lead(job_, *call);
    validated_ = std::move(call->request().kind == Kind::validation ? call : validated);
    return report;
  }

  PendingUpdate send_async(commit::Request request) {
    std::unique_ptr<Turn> turn = take_turn_to_send();
    check_can_overlap();
    ++ticket_;
    const auto source_free = std::make_shared<Signal>();
    validated_.reset();
    auto call = std::make_unique<runtime::Call>(job_, std::move(request));
    call->take_head_start(std::bind_front(&Signal::give, source_free));
    auto pending = std::make_unique<PendingUpdate::State>();
    pending->source_free = source_free->future();
    auto run = [self = shared_from_this(), turn = std::move(turn), source_free,
                call = std::move(call)]() mutable {
      // The future keeps this function alive, but these must go before the report is ready.
      const std::shared_ptr<Impl> impl = std::move(self);
      const std::unique_ptr<Turn> held = std::move(turn);
      const std::unique_ptr<runtime::Call> own = std::move(call);
      runtime::mark_background_thread();
      try {
        const Report report = runtime::lead(impl->job_, *own);
        source_free->give();
        return report;
      } catch (...) {
        source_free->give();
        throw;
      }
    };
    pending->report = std::async(std::launch::async, std::move(run));
    return PendingUpdate(std::move(pending));
  }

  void leave() {
    const std::unique_ptr<Turn> turn = take_turn();
    job_.leave();
  }

  [[nodiscard]] Ticket ticket() const { return ticket_; }

  [[nodiscard]] std::unique_ptr<Turn> take_turn_to_receive() {
    if (job_.source) {
      throw UsageError("a trainer rank calls update(), which also receives if it has both roles");
    }
    return take_turn();
  }

  /// Throws unless the rank is in an engine.
  [[nodiscard]] runtime::Job& rollout() {
    if (!job_.engine) {
      throw UsageError("this rank has no Rollout, and so no gate and nothing to put to sleep");
    }
    return job_;
  }

  void serve(const Observer& observer, const std::stop_token& stop) {
    const auto report_error = [&](const Error& error) {
      if (observer.on_error) {
        notify(job_.rank, observer.on_error, error);
      } else {
        log::warn(text("an update failed: ", error.what()));
      }
    };
    while (true) {
      try {
        const std::optional<Report> report = runtime::follow(job_, stop);
        if (!report) {
          return;
        }
        if (observer.on_update && !report->is_check) {
          notify(job_.rank, observer.on_update, *report);
        }
      } catch (const Error& error) {
        report_error(error);
      } catch (const std::exception& error) {  // out of memory or threads
        job_.engine->close();
        report_error(
            ClosedError(text("rank ", job_.rank, " takes no more updates: ", error.what())));
        return;
      }
    }
  }

 private:
  std::unique_ptr<Turn> take_turn_to_send() {
    if (!job_.source) {
      throw UsageError(
          "update(), check() and together() are for trainer ranks; call receive() or serve()");
    }
    return take_turn();
  }

  void check_can_overlap() const {
    if (job_.source->streams()) {
      throw UsageError("a Stream is read on the calling thread, so send it with update()");
    }
    if (job_.transport == Transport::nccl && job_.options().transport != Transport::nccl) {
      throw UsageError(
          "update_async() would run NCCL beside the trainer's own collectives, which can deadlock; "
          "use staged mode, or name a transport in the options");
    }
  }

  std::unique_ptr<Turn> take_turn() {
    return std::make_unique<Turn>(busy_,
                                  "this Broadcaster is already in update(), receive() or serve()");
  }

  std::shared_ptr<World::Backend> world_;
  Turn world_turn_;
  runtime::Job job_;
  std::unique_ptr<runtime::Call> validated_;
  std::atomic<bool> busy_ = false;
  std::atomic<Ticket> ticket_ = 0;  // counts as the member does, for any thread to read
};

Broadcaster::Broadcaster(const World& world, Trainer trainer, const Options& options)
    : impl_(std::make_shared<Impl>(world.backend_, std::move(trainer), std::nullopt, options)) {}

Broadcaster::Broadcaster(const World& world, Rollout rollout, const Options& options)
    : impl_(std::make_shared<Impl>(world.backend_, std::nullopt, std::move(rollout), options)) {}

Broadcaster::Broadcaster(const World& world, Trainer trainer, Rollout rollout,
                         const Options& options)
    : impl_(std::make_shared<Impl>(world.backend_, std::move(trainer), std::move(rollout),
                                   options)) {}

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
  impl_->send({.kind = Kind::errand}, work);
}

void Broadcaster::validate(Version version, std::optional<std::vector<std::string>> only) {
  commit::Request request =
      only ? partial_update(version, std::move(*only)) : commit::Request{.version = version};
  request.kind = Kind::validation;
  impl_->send(std::move(request));
}

Ticket Broadcaster::ticket() const { return impl_->ticket(); }

std::optional<Report> Broadcaster::receive(const std::stop_token& stop, Ticket after) {
  const std::unique_ptr<Turn> turn = impl_->take_turn_to_receive();
  if (const auto& participant = impl_->job().participant) {
    participant->pass_over(after);
  }
  return runtime::follow(impl_->job(), stop);
}

std::jthread Broadcaster::serve(Observer observer) {
  return std::jthread([impl = impl_, turn = impl_->take_turn_to_receive(),
                       observer = std::move(observer)](const std::stop_token& stop) mutable {
    runtime::mark_background_thread();
    impl->serve(observer, stop);
    turn.reset();  // before `impl`, which holds its flag
  });
}

void Broadcaster::leave() { impl_->leave(); }

void Broadcaster::sleep(int level) { impl_->rollout().sleep_controller->sleep(level); }

void Broadcaster::wake_up(const std::vector<std::string>& tags) {
  impl_->rollout().sleep_controller->wake_up(tags);
}

void Broadcaster::release() { impl_->job().release(); }

Gate Broadcaster::gate() const { return impl_->rollout().engine->gate(); }

Transport Broadcaster::transport() const { return impl_->job().transport; }

}  // namespace weightcast
