// The public face of a job: it checks that each call suits the rank, and comes in its turn.
#include "weightcast/broadcaster.hpp"

#include <algorithm>
#include <atomic>

#include "base/log.hpp"
#include "base/text.hpp"
#include "update/update.hpp"

namespace weightcast {
namespace {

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

void notify(const auto& callback, const auto& news) {
  try {
    callback(news);
  } catch (const std::exception& error) {
    log::warn(text("an observer of serve() threw: ", error.what()));
  }
}

}  // namespace

class Broadcaster::Impl {
 public:
  Impl(std::shared_ptr<World::Backend> world, std::optional<Trainer> trainer,
       std::optional<Rollout> rollout, const Options& options)
      : world_(std::move(world)),
        world_turn_(world_->has_broadcaster,
                    "this World already has a Broadcaster; destroy it, or make a second World"),
        job_(*world_, std::move(trainer), std::move(rollout), options) {}

  [[nodiscard]] update::Job& job() { return job_; }

  Report send(const protocol::Request& request, const std::function<void()>& errand = {}) {
    if (!job_.source) {
      throw UsageError(
          "update(), check() and together() are for trainer ranks; call receive() or serve()");
    }
    const std::unique_ptr<Turn> turn = take_turn();
    ++ticket_;
    return update::lead(job_, request, errand);
  }

  [[nodiscard]] Ticket ticket() const { return ticket_; }

  [[nodiscard]] std::unique_ptr<Turn> take_turn_to_receive() {
    if (job_.source) {
      throw UsageError("a trainer rank calls update(), which also receives if it has both roles");
    }
    return take_turn();
  }

  /// Throws unless the rank is in an engine.
  [[nodiscard]] update::Job& rollout() {
    if (!job_.engine) {
      throw UsageError("this rank has no Rollout, and so no gate and nothing to put to sleep");
    }
    return job_;
  }

  void serve(const Observer& observer, const std::stop_token& stop) {
    while (true) {
      try {
        const std::optional<Report> report = update::follow(job_, stop);
        if (!report) {
          return;
        }
        if (observer.on_update && !report->is_check) {
          notify(observer.on_update, *report);
        }
      } catch (const Error& error) {
        if (observer.on_error) {
          notify(observer.on_error, error);
        } else {
          log::warn(text("an update failed: ", error.what()));
        }
      }
    }
  }

 private:
  std::unique_ptr<Turn> take_turn() {
    return std::make_unique<Turn>(busy_,
                                  "this Broadcaster is already in update(), receive() or serve()");
  }

  std::shared_ptr<World::Backend> world_;
  Turn world_turn_;
  update::Job job_;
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
  std::ranges::sort(only);  // ranks may list one subset in different orders
  return impl_->send({.version = version, .subset = std::move(only)});
}

void Broadcaster::check() { impl_->send({.kind = protocol::Request::Kind::check}); }

void Broadcaster::together(const std::function<void()>& work) {
  impl_->send({.kind = protocol::Request::Kind::errand}, work);
}

Ticket Broadcaster::ticket() const { return impl_->ticket(); }

std::optional<Report> Broadcaster::receive(const std::stop_token& stop, Ticket after) {
  const std::unique_ptr<Turn> turn = impl_->take_turn_to_receive();
  impl_->job().member->pass_over(after);
  return update::follow(impl_->job(), stop);
}

std::jthread Broadcaster::serve(Observer observer) {
  return std::jthread([impl = impl_, turn = impl_->take_turn_to_receive(),
                       observer = std::move(observer)](const std::stop_token& stop) mutable {
    impl->serve(observer, stop);
    turn.reset();  // before `impl`, which holds its flag
  });
}

void Broadcaster::sleep(int level) { impl_->rollout().sleeper->sleep(level); }

void Broadcaster::wake_up(const std::vector<std::string>& tags) {
  impl_->rollout().sleeper->wake_up(tags);
}

void Broadcaster::release() { impl_->job().release(); }

Gate Broadcaster::gate() const { return impl_->rollout().engine->gate(); }

Transport Broadcaster::transport() const { return impl_->job().transport; }

}  // namespace weightcast
