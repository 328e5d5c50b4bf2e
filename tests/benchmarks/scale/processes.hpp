// Runs the ranks of a job as processes of this machine, and reads the kernel's counters for them.
#pragma once

#include <pthread.h>
#include <sys/mman.h>

#include <cstdint>
#include <functional>
#include <new>
#include <span>
#include <string_view>
#include <vector>

#include "weightcast/store.hpp"

namespace weightcast::benchmark {

/// Ends the process with a message unless `condition` holds.
void require(bool condition, std::string_view expectation);

/// Values that this process shares with those that it starts later. They are never freed.
template <typename T>
std::span<T> share(std::size_t count) {
  void* memory =
      mmap(nullptr, count * sizeof(T), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  require(memory != MAP_FAILED, "memory can be shared");
  std::uninitialized_value_construct_n(static_cast<T*>(memory), count);
  return {static_cast<T*>(memory), count};
}

/// For `count` threads of any of the job's processes.
class Barrier {
 public:
  explicit Barrier(int count);
  void wait() const { pthread_barrier_wait(barrier_); }

 private:
  pthread_barrier_t* barrier_;
};

/// How a rank finds the job's store, which has a process of its own.
struct StoreAccess {
  std::uint16_t port = 0;
  StoreOptions options = {};

  [[nodiscard]] Store connect() const { return connect_store("127.0.0.1", port, options); }
};

/// Forks a store and `count` processes, and waits for them. It ends them all if one fails.
void run_processes(int count, const std::function<void(int index, const StoreAccess&)>& body);

/// The payload of one of this process's TCP connections.
struct SocketBytes {
  std::uint16_t peer_port = 0;
  std::int64_t sent = 0;
  std::int64_t received = 0;
};

[[nodiscard]] std::vector<SocketBytes> count_socket_bytes();
/// All that has crossed loopback in this network namespace, with headers.
[[nodiscard]] std::int64_t count_loopback_bytes();
[[nodiscard]] int count_descriptors();
// These two are of all the threads of this process together.
[[nodiscard]] std::int64_t count_context_switches();
[[nodiscard]] double cpu_seconds();

}  // namespace weightcast::benchmark
