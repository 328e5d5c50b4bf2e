#include "control/socket.hpp"

#include <netdb.h>
#include <netinet/tcp.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <unistd.h>

#include <array>
#include <asio/ip/address.hpp>
#include <cerrno>
#include <memory>
#include <system_error>

#include "base/failure.hpp"

namespace weightcast::control {
namespace {

constexpr int kNonBlocking = SOCK_NONBLOCK | SOCK_CLOEXEC;

std::string system_reason() {
  const bool is_full = errno == EMFILE;
  return std::generic_category().message(errno) + (is_full ? "; raise `ulimit -n`" : "");
}

/// Null if the name is unknown.
std::shared_ptr<addrinfo> resolve(const Address& address, int flags = 0) {
  addrinfo hints{};
  hints.ai_flags = flags;
  hints.ai_socktype = SOCK_STREAM;
  addrinfo* found = nullptr;
  if (getaddrinfo(address.host.c_str(), text(address.port).c_str(), &hints, &found) != 0) {
    return nullptr;
  }
  return {found, freeaddrinfo};
}

/// Tries once more with a higher limit if the process has run out of descriptors.
int open_descriptor(const auto& open) {
  const int descriptor = open();
  return descriptor < 0 && errno == EMFILE && raise_descriptor_limit() ? open() : descriptor;
}

int open_stream(const addrinfo& address, int flags) {
  return open_descriptor([&] { return socket(address.ai_family, SOCK_STREAM | flags, 0); });
}

}  // namespace

std::size_t count_moved(std::ptrdiff_t result) {
  if (result >= 0 || errno == EAGAIN || errno == EINTR) {
    return std::max<std::ptrdiff_t>(result, 0);
  }
  if (errno == ECONNRESET || errno == EPIPE) {
    throw RemoteFailure("the peer has closed the connection");
  }
  throw Failure(system_reason());
}

bool Address::is_local() const {
  std::error_code error;
  const asio::ip::address number = asio::ip::make_address(host, error);
  return !error && (number.is_loopback() || number.is_unspecified());
}

std::string Address::text() const { return weightcast::text('\'', host, "', port ", port); }

std::string address_towards(const Address& remote) {
  const std::shared_ptr<addrinfo> found = resolve(remote);
  for (const addrinfo* at = found.get(); at != nullptr; at = at->ai_next) {
    const Socket probe(socket(at->ai_family, SOCK_DGRAM | SOCK_CLOEXEC, 0));
    if (::connect(probe.descriptor_, at->ai_addr, at->ai_addrlen) == 0) {
      return probe.local_address().host;
    }
  }
  throw UsageError(text("found no route to the store's host '", remote.host, "'; check its name"));
}

bool raise_descriptor_limit() {
  rlimit limit{};
  getrlimit(RLIMIT_NOFILE, &limit);
  return std::exchange(limit.rlim_cur, limit.rlim_max) < limit.rlim_max &&
         setrlimit(RLIMIT_NOFILE, &limit) == 0;
}

Socket::Socket(int descriptor) : descriptor_(descriptor) {
  const int on = 1;
  if (descriptor >= 0) {
    setsockopt(descriptor, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on);  // for a job that restarts
    setsockopt(descriptor, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
  }
}

Socket& Socket::operator=(Socket&& other) noexcept {
  std::swap(descriptor_, other.descriptor_);
  return *this;
}

Socket::~Socket() {
  if (descriptor_ >= 0) {
    close(descriptor_);
  }
}

Socket Socket::listen(const Address& address) {
  std::string reason = "The name is unknown";
  const std::shared_ptr<addrinfo> found = resolve(address);
  for (const addrinfo* at = found.get(); at != nullptr; at = at->ai_next) {
    Socket made(open_stream(*at, kNonBlocking));
    if (made.descriptor_ >= 0 && bind(made.descriptor_, at->ai_addr, at->ai_addrlen) == 0 &&
        ::listen(made.descriptor_, SOMAXCONN) == 0) {
      return made;
    }
    reason = system_reason();
  }
  const bool has_port = address.port != 0;
  throw UsageError(text("cannot listen on ", has_port ? address.text() : "'" + address.host + "'",
                        ": ", reason, "; give an address of this host",
                        has_port ? ", and a free port" : ""));
}

Socket Socket::connect(const Address& address) {
  const std::shared_ptr<addrinfo> at = resolve(address, AI_NUMERICHOST);
  if (!at) {
    throw Failure("the address is not numeric");
  }
  Socket made(open_stream(*at, kNonBlocking));
  if (made.descriptor_ < 0 ||
      (::connect(made.descriptor_, at->ai_addr, at->ai_addrlen) != 0 && errno != EINPROGRESS)) {
    throw Failure(system_reason());
  }
  return made;
}

std::optional<Socket> Socket::reach(const Address& address) {
  const std::shared_ptr<addrinfo> found = resolve(address);
  for (const addrinfo* at = found.get(); at != nullptr; at = at->ai_next) {
    Socket made(open_stream(*at, SOCK_CLOEXEC));
    if (made.descriptor_ < 0 && errno == EMFILE) {
      throw Failure(system_reason());
    }
    if (::connect(made.descriptor_, at->ai_addr, at->ai_addrlen) == 0) {
      return made;
    }
  }
  return std::nullopt;
}

std::optional<Socket> Socket::accept() const {
  const int descriptor =
      open_descriptor([&] { return accept4(descriptor_, nullptr, nullptr, kNonBlocking); });
  if (descriptor >= 0) {
    return Socket(descriptor);
  }
  if (errno == EMFILE || errno == ENFILE || errno == ENOBUFS || errno == ENOMEM) {
    throw Failure("cannot accept a connection: " + system_reason());
  }
  return std::nullopt;  // any other error concerns one connection, whose peer sees it
}

std::size_t Socket::send(std::span<const std::byte> bytes) const {
  return count_moved(::send(descriptor_, bytes.data(), bytes.size(), MSG_NOSIGNAL | MSG_DONTWAIT));
}

std::size_t Socket::receive(std::span<std::byte> bytes) const {
  const ssize_t result = recv(descriptor_, bytes.data(), bytes.size(), MSG_DONTWAIT);
  if (result == 0) {
    throw RemoteFailure("the peer has closed the connection");
  }
  return count_moved(result);
}

Address Socket::local_address() const {
  sockaddr_storage storage{};
  socklen_t length = sizeof storage;
  auto* address = reinterpret_cast<sockaddr*>(&storage);
  std::array<char, NI_MAXHOST> host{};
  std::array<char, NI_MAXSERV> port{};
  getsockname(descriptor_, address, &length);
  getnameinfo(address, length, host.data(), host.size(), port.data(), port.size(),
              NI_NUMERICHOST | NI_NUMERICSERV);
  return {host.data(), static_cast<std::uint16_t>(std::stoi(port.data()))};
}

}  // namespace weightcast::control
