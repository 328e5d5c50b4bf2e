#include "control/exit_hook.hpp"

#include <unistd.h>

#include <cstdlib>
#include <map>
#include <mutex>
#include <utility>

namespace weightcast::control {
namespace {

struct Action {
  pid_t process;
  std::function<void()> work;

  void run() const {
    if (process == getpid()) {
      work();
    }
  }
};

class Registry {
 public:
  /// It is never destroyed, since a hook may be a static object itself.
  static Registry& get() {
    static auto* const registry = new Registry;
    return *registry;
  }

  void add(const ExitHook* hook, Action action) {
    const std::scoped_lock lock(mutex_);
    actions_.emplace(hook, std::move(action));
  }

  void run(const ExitHook* hook) {
    std::unique_lock lock(mutex_);
    const auto entry = actions_.extract(hook);
    lock.unlock();
    if (entry) {
      entry.mapped().run();
    }
  }

 private:
  Registry() {
    std::atexit([] { get().run_all(); });
  }

  void run_all() {
    std::unique_lock lock(mutex_);
    const auto actions = std::exchange(actions_, {});
    lock.unlock();
    for (const auto& [hook, action] : actions) {
      action.run();
    }
  }

  std::mutex mutex_;
  std::map<const ExitHook*, Action> actions_;
};

}  // namespace

ExitHook::ExitHook(std::function<void()> action) {
  Registry::get().add(this, {getpid(), std::move(action)});
}

ExitHook::~ExitHook() { Registry::get().run(this); }

}  // namespace weightcast::control
