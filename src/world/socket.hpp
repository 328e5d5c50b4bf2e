// The little that c10d cannot be asked to do with sockets.
#pragma once

#include <cstdint>
#include <string>
#include <utility>

namespace weightcast::world {

class Socket {
 public:
  /// Bound to `address` alone. With port 0, the system picks one. Throws UsageError.
  [[nodiscard]] static Socket bind(const std::string& address, std::uint16_t port);
  /// Whether something listens there. It may take minutes to find that out.
  [[nodiscard]] static bool answers(const std::string& address, std::uint16_t port);

  Socket(Socket&& other) noexcept : descriptor_(other.release()) {}
  Socket& operator=(Socket&&) = delete;
  ~Socket();

  [[nodiscard]] std::uint16_t port() const;
  /// Whether its address is a loopback or a wildcard, which means nothing to another host.
  [[nodiscard]] bool is_local() const;
  /// Gives the descriptor to the caller.
  [[nodiscard]] int release() { return std::exchange(descriptor_, -1); }

 private:
  explicit Socket(int family);

  int descriptor_;
};

}  // namespace weightcast::world
