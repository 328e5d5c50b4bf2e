#include "benchmarks/scale/processes.hpp"

#include <linux/tcp.h>
#include <netinet/in.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <csignal>
#include <ctime>
#include <filesystem>
#include <fstream>
#include <iostream>
#include <random>
#include <thread>

#include "base/text.hpp"

namespace weightcast::benchmark {
namespace {

constexpr unsigned kLongestRunSeconds = 600;

/// The child dies with this process.
pid_t start_process(const std::function<void()>& body) {
  const pid_t child = fork();
  require(child >= 0, "a process can be started");
  if (child > 0) {
    return child;
  }
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  alarm(kLongestRunSeconds);
  try {
    body();
  } catch (const std::exception& error) {
    require(false, text("no error, but got: ", error.what()));
  }
  _exit(EXIT_SUCCESS);
}

/// One of them is that of the listing itself.
std::vector<int> list_descriptors() {
  std::vector<int> descriptors;
  for (const auto& entry : std::filesystem::directory_iterator("/proc/self/fd")) {
    descriptors.push_back(std::stoi(entry.path().filename()));
  }
  return descriptors;
}

}  // namespace

void require(bool condition, std::string_view expectation) {
  if (!condition) {
    std::cerr << text("benchmark_scale expected: ", expectation, '\n');
    _exit(EXIT_FAILURE);
  }
}

Barrier::Barrier(int count) : barrier_(share<pthread_barrier_t>(1).data()) {
  pthread_barrierattr_t attributes{};
  pthread_barrierattr_init(&attributes);
  pthread_barrierattr_setpshared(&attributes, PTHREAD_PROCESS_SHARED);
  pthread_barrier_init(barrier_, &attributes, count);
}

void run_processes(int count, const std::function<void(int index, const StoreAccess&)>& body) {
  rlimit limit{};
  getrlimit(RLIMIT_NOFILE, &limit);
  limit.rlim_cur = limit.rlim_max;
  setrlimit(RLIMIT_NOFILE, &limit);

  std::atomic<std::uint16_t>& port = share<std::atomic<std::uint16_t>>(1)[0];
  const pid_t store = start_process([&] {
    const HostedStore hosted = host_store();
    port = hosted.port;
    while (true) {
      pause();
    }
  });
  while (port == 0) {
    require(waitpid(store, nullptr, WNOHANG) == 0, "the store starts");
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  std::random_device dice;
  const StoreAccess access{port, {.secret = text(dice(), '-', dice(), '-', dice(), '-', dice())}};
  for (int index = 0; index < count; ++index) {
    start_process([&] { body(index, access); });
  }
  for (int left = count; left > 0; --left) {
    int status = 0;
    require(wait(&status) > 0 && status == 0, text("every process ends well, not with ", status));
  }
  kill(store, SIGKILL);
  waitpid(store, nullptr, 0);
}

std::vector<SocketBytes> count_socket_bytes() {
  std::vector<SocketBytes> sockets;
  for (const int descriptor : list_descriptors()) {
    sockaddr_in6 peer{};  // the port has the same place in either family
    tcp_info info{};
    socklen_t peer_size = sizeof peer;
    socklen_t info_size = sizeof info;
    if (getpeername(descriptor, reinterpret_cast<sockaddr*>(&peer), &peer_size) == 0 &&
        getsockopt(descriptor, IPPROTO_TCP, TCP_INFO, &info, &info_size) == 0) {
      sockets.push_back({ntohs(peer.sin6_port), static_cast<std::int64_t>(info.tcpi_bytes_acked),
                         static_cast<std::int64_t>(info.tcpi_bytes_received)});
    }
  }
  return sockets;
}

std::int64_t count_loopback_bytes() {
  std::ifstream table("/proc/net/dev");
  for (std::string name; std::getline(table >> std::ws, name);) {
    if (name.starts_with("lo:")) {
      return std::stoll(name.substr(3));
    }
  }
  throw std::runtime_error("/proc/net/dev does not list loopback");
}

int count_descriptors() { return static_cast<int>(list_descriptors().size()) - 1; }

std::int64_t count_context_switches() {
  rusage usage{};
  getrusage(RUSAGE_SELF, &usage);
  return usage.ru_nvcsw + usage.ru_nivcsw;
}

double cpu_seconds() { return static_cast<double>(std::clock()) / CLOCKS_PER_SEC; }

}  // namespace weightcast::benchmark
