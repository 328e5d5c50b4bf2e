#include "control/close_on_fork.hpp"

#include <fcntl.h>
#include <pthread.h>
#include <unistd.h>

#include <mutex>
#include <set>

namespace weightcast::control {
namespace {

struct ForkRegistry {
  std::mutex mutex;
  std::set<int> descriptors;
};

ForkRegistry& fork_registry();

/// The descriptors are replaced and not closed, because objects in the child still hold their
/// numbers.
void replace_in_child() {
  if (const int null = open("/dev/null", O_RDWR | O_CLOEXEC); null >= 0) {
    for (const int descriptor : fork_registry().descriptors) {
      dup3(null, descriptor, O_CLOEXEC);
    }
    close(null);
  }
  fork_registry().descriptors.clear();
  fork_registry().mutex.unlock();
}

/// It is never destroyed, since threads may use it while the process exits.
ForkRegistry& fork_registry() {
  static ForkRegistry* const registry = [] {
    pthread_atfork([] { fork_registry().mutex.lock(); }, [] { fork_registry().mutex.unlock(); },
                   replace_in_child);
    return new ForkRegistry;
  }();
  return *registry;
}

}  // namespace

CloseOnFork::CloseOnFork(int descriptor) : descriptor_(descriptor) {
  const std::scoped_lock lock(fork_registry().mutex);
  fork_registry().descriptors.insert(descriptor);
}

CloseOnFork::~CloseOnFork() {
  const std::scoped_lock lock(fork_registry().mutex);
  fork_registry().descriptors.erase(descriptor_);
}

}  // namespace weightcast::control
