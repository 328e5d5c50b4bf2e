#include "world/socket.hpp"

#include <netdb.h>
#include <netinet/in.h>
#include <sys/socket.h>
#include <unistd.h>

#include <cerrno>
#include <memory>
#include <system_error>

#include "base/text.hpp"
#include "weightcast/error.hpp"

namespace weightcast::world {
namespace {

/// Null if the name is unknown.
std::shared_ptr<addrinfo> resolve(const std::string& address, std::uint16_t port) {
  addrinfo hints{};
  hints.ai_socktype = SOCK_STREAM;
  addrinfo* found = nullptr;
  if (getaddrinfo(address.c_str(), text(port).c_str(), &hints, &found) != 0) {
    return nullptr;
  }
  return {found, freeaddrinfo};
}

union Address {
  sockaddr_in6 v6;
  sockaddr_in v4;
  sockaddr any;
};

Address address_of(int descriptor) {
  Address address{};
  socklen_t length = sizeof address;
  getsockname(descriptor, &address.any, &length);
  return address;
}

}  // namespace

Socket::Socket(int family) : descriptor_(socket(family, SOCK_STREAM | SOCK_CLOEXEC, 0)) {
  const int on = 1;  // a job that restarts must get its port back at once
  setsockopt(descriptor_, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on);
}

Socket::~Socket() {
  if (descriptor_ >= 0) {
    close(descriptor_);
  }
}

Socket Socket::bind(const std::string& address, std::uint16_t port) {
  std::string reason = "The name is unknown";
  const std::shared_ptr<addrinfo> found = resolve(address, port);
  for (const addrinfo* at = found.get(); at; at = at->ai_next) {
    Socket socket(at->ai_family);
    if (::bind(socket.descriptor_, at->ai_addr, at->ai_addrlen) == 0 &&
        listen(socket.descriptor_, SOMAXCONN) == 0) {
      return socket;
    }
    reason = std::generic_category().message(errno);
  }
  throw UsageError(text("cannot listen on '", address, "'", port == 0 ? "" : text(", port ", port),
                        ": ", reason, "; give an address of this host",
                        port == 0 ? "" : ", and a free port"));
}

bool Socket::answers(const std::string& address, std::uint16_t port) {
  const std::shared_ptr<addrinfo> found = resolve(address, port);
  for (const addrinfo* at = found.get(); at; at = at->ai_next) {
    if (connect(Socket(at->ai_family).descriptor_, at->ai_addr, at->ai_addrlen) == 0) {
      return true;
    }
  }
  return false;
}

std::uint16_t Socket::port() const {
  const Address address = address_of(descriptor_);
  return ntohs(address.any.sa_family == AF_INET ? address.v4.sin_port : address.v6.sin6_port);
}

bool Socket::is_local() const {
  const Address address = address_of(descriptor_);
  if (address.any.sa_family == AF_INET) {
    const std::uint32_t number = ntohl(address.v4.sin_addr.s_addr);
    return number == INADDR_ANY || number >> IN_CLASSA_NSHIFT == IN_LOOPBACKNET;
  }
  return IN6_IS_ADDR_LOOPBACK(&address.v6.sin6_addr) ||
         IN6_IS_ADDR_UNSPECIFIED(&address.v6.sin6_addr);
}

}  // namespace weightcast::world
