#include "support/gpu_double/mesh.hpp"

#include <poll.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <deque>
#include <functional>

#include "support/gpu_double/state.hpp"

namespace weightcast::test::gpu_double {
namespace {

using Kind = Operation::Kind;

/// How long a blocked call takes to notice `stop`.
constexpr int kNapMilliseconds = 5;

struct Hello {
  std::int64_t rank;
  std::int64_t size;
  std::int64_t collective;
  std::int64_t gpu;
};

template <typename T>
std::span<std::byte> bytes_of(T& value) {
  return std::as_writable_bytes(std::span(&value, 1));
}

/// Calls `bind` or `connect` on a new socket. Its name is abstract, so it leaves no file behind.
int open_socket(const std::string& name, int rank, auto attach) {
  sockaddr_un address{.sun_family = AF_UNIX, .sun_path = {}};
  text(name, '/', rank).copy(&address.sun_path[1], sizeof address.sun_path - 1);
  const int descriptor = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
  if (attach(descriptor, reinterpret_cast<const sockaddr*>(&address), sizeof address) != 0) {
    close(descriptor);
    return -1;
  }
  return descriptor;
}

}  // namespace

/// What one end of a link tells the other about its next operation.
struct Mesh::Request {
  std::int64_t bytes = 0;
  std::int64_t root = 0;

  /// Fails the test unless a send of this fits that receive.
  [[nodiscard]] bool fits(const Request& receive) const {
    return require(receive.root == root, "a broadcast has root ", root, " here, and ", receive.root,
                   " on the next rank") &&
           require(receive.bytes == bytes, bytes, " bytes were sent to a receive of ",
                   receive.bytes);
  }
};

struct Mesh::Step {
  int socket;
  bool writes;
  std::span<std::byte> bytes;
  std::function<bool()> check = {};  ///< once the bytes have moved

  static Step of_data(int socket, bool writes, std::span<std::byte> bytes) {
    const auto arrived = [bytes] { return note_arrival(bytes), true; };
    return {socket, writes, bytes, writes ? std::function<bool()>() : arrived};
  }
};

/// Steps that happen in order.
struct Mesh::Lane {
  std::deque<Step> steps;

  /// Goes as far as it can without blocking.
  ncclResult_t advance() {
    for (; !steps.empty(); steps.pop_front()) {
      auto& [socket, writes, bytes, check] = steps.front();
      while (!bytes.empty()) {
        const ssize_t moved =
            writes ? send(socket, bytes.data(), bytes.size(), MSG_DONTWAIT | MSG_NOSIGNAL)
                   : recv(socket, bytes.data(), bytes.size(), MSG_DONTWAIT);
        if (moved <= 0) {
          return moved < 0 && errno == EAGAIN ? ncclSuccess : ncclRemoteError;
        }
        bytes = bytes.subspan(moved);
      }
      if (check && !check()) {
        return ncclInvalidUsage;
      }
    }
    return ncclSuccess;
  }
};

Mesh::Mesh(std::string name, int rank, int size)
    : name_(std::move(name)), rank_(rank), size_(size) {}

Mesh::~Mesh() {
  for (const auto& [link, socket] : sockets_) {
    close(socket);
  }
}

void Mesh::drop() {
  for (const auto& [link, socket] : sockets_) {
    shutdown(socket, SHUT_RDWR);
  }
}

ncclResult_t Mesh::connect() {
  const int listener = open_socket(name_, rank_, bind);
  if (!require(listener >= 0 && listen(listener, SOMAXCONN) == 0, "rank ", rank_, " is taken")) {
    return ncclInvalidUsage;
  }
  ncclResult_t result = ncclSuccess;
  while (result == ncclSuccess && std::ssize(sockets_) < 4 * (size_ - 1)) {
    for (int peer = 0; peer < size_; ++peer) {
      if (peer != rank_ && dial({rank_, peer, false})) {
        dial({rank_, peer, true});
      }
    }
    result = stopped_ ? ncclInternalError : answer(listener);
  }
  close(listener);
  return result;
}

bool Mesh::dial(const Link& link) {
  if (!sockets_.contains(link)) {
    const int socket = open_socket(name_, link.to, ::connect);
    if (socket < 0) {
      return false;
    }
    const Hello hello{rank_, size_, link.collective ? 1 : 0, gpu_serial()};
    send(socket, &hello, sizeof hello, MSG_NOSIGNAL);
    sockets_[link] = socket;
  }
  return true;
}

ncclResult_t Mesh::answer(int listener) {
  pollfd waiting{.fd = listener, .events = POLLIN, .revents = 0};
  if (poll(&waiting, 1, kNapMilliseconds) <= 0) {
    return ncclSuccess;
  }
  const int socket = accept4(listener, nullptr, nullptr, SOCK_CLOEXEC);
  Hello hello{};
  if (recv(socket, &hello, sizeof hello, MSG_WAITALL) != sizeof hello) {
    close(socket);
    return ncclRemoteError;
  }
  const Link back{rank_, static_cast<int>(hello.rank), hello.collective != 0};
  sockets_[{back.to, back.from, back.collective}] = socket;
  dial(back);  // Even if about to refuse, so that the peer sees the reason too.
  const bool fits = require(hello.size == size_, "ranks disagree on the communicator's size") &&
                    require(hello.gpu != gpu_serial(), "two ranks share a GPU");
  return fits ? ncclSuccess : ncclInvalidUsage;
}

/// A broadcast goes round the ring: first the link in, then the link out.
std::vector<Mesh::Link> Mesh::links_of(const Operation& operation) const {
  if (operation.kind == Kind::send) {
    return {{rank_, operation.peer, false}};
  }
  if (operation.kind == Kind::receive) {
    return {{operation.peer, rank_, false}};
  }
  if (size_ == 1) {
    return {};
  }
  return {{(rank_ + size_ - 1) % size_, rank_, true}, {rank_, (rank_ + 1) % size_, true}};
}

bool Mesh::is_first_contact(const std::vector<Operation>& group) const {
  return std::ranges::any_of(group, [&](const Operation& operation) {
    return std::ranges::any_of(links_of(operation),
                               [&](const Link& link) { return !contacted_.contains(link); });
  });
}

ncclResult_t Mesh::make_contact(const std::vector<Operation>& group) {
  std::byte token{};
  std::vector<Lane> lanes;
  for (const Operation& operation : group) {
    for (const Link& link : links_of(operation)) {
      if (contacted_.insert(link).second) {
        const int socket = sockets_.at(link);
        lanes.push_back({{{socket, true, bytes_of(token)}, {socket, false, bytes_of(token)}}});
      }
    }
  }
  return advance(std::move(lanes));
}

/// The sender announces its size. A large send then waits for the receiver's word.
void Mesh::add_steps_of_pair(const Operation& operation, Request& own, Request& other,
                             Lane& lane) const {
  const int socket = sockets_.at(links_of(operation).front());
  const bool sends = operation.kind == Kind::send;
  lane.steps.push_back(sends
                           ? Step{socket, true, bytes_of(own)}
                           : Step{socket, false, bytes_of(other), [&] { return other.fits(own); }});
  if (operation.bytes.size() > kBufferedBytes) {
    lane.steps.push_back({socket, !sends, bytes_of(other)});
  }
  lane.steps.push_back(Step::of_data(socket, sends, operation.bytes));
}

/// Requests go against the data, even into the root, so that any disagreement is seen.
void Mesh::add_steps_of_ring(const Operation& operation, Request& own, Request& other,
                             Lane& lane) const {
  const std::vector<Link> links = links_of(operation);
  for (const Link& link : links) {
    const int socket = sockets_.at(link);
    lane.steps.push_back(link.from == rank_
                             ? Step{socket, false, bytes_of(other), [&] { return own.fits(other); }}
                             : Step{socket, true, bytes_of(own)});
  }
  for (const Link& link : links) {
    if (link.to != operation.peer) {
      lane.steps.push_back(Step::of_data(sockets_.at(link), link.from == rank_, operation.bytes));
    }
  }
}

ncclResult_t Mesh::run(const std::vector<Operation>& group) {
  std::deque<Request> requests;
  std::map<Link, Lane> by_link;
  for (const Operation& operation : group) {
    const bool is_broadcast = operation.kind == Kind::broadcast;
    Request& own = requests.emplace_back(
        Request{std::ssize(operation.bytes), is_broadcast ? operation.peer : -1});
    Request& other = requests.emplace_back();
    if (!is_broadcast) {
      add_steps_of_pair(operation, own, other, by_link[links_of(operation).front()]);
    } else if (size_ > 1) {
      add_steps_of_ring(operation, own, other, by_link[links_of(operation).front()]);
    }
  }
  std::vector<Lane> lanes;
  lanes.reserve(by_link.size());
  for (auto& [link, lane] : by_link) {
    lanes.push_back(std::move(lane));
  }
  return advance(std::move(lanes));
}

ncclResult_t Mesh::advance(std::vector<Lane> lanes) {
  while (!stopped_) {
    std::vector<pollfd> blocked;
    for (Lane& lane : lanes) {
      if (const ncclResult_t result = lane.advance(); result != ncclSuccess) {
        return result;
      }
      if (!lane.steps.empty()) {
        const Step& step = lane.steps.front();
        blocked.push_back({step.socket, static_cast<short>(step.writes ? POLLOUT : POLLIN), 0});
      }
    }
    if (blocked.empty()) {
      return ncclSuccess;
    }
    poll(blocked.data(), blocked.size(), kNapMilliseconds);
  }
  return ncclInternalError;
}

}  // namespace weightcast::test::gpu_double
