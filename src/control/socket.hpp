// TCP sockets that never block, for threads that poll.
#pragma once

#include <chrono>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <utility>

#include "base/codec.hpp"

namespace weightcast::control {

/// A listener keeps at most this many connections that have yet to prove the secret. To accept
/// another, it closes the oldest once that has been open for `kTimeToProve`.
inline constexpr std::size_t kMaxUnproven = 256;
inline constexpr std::chrono::milliseconds kTimeToProve{100};
/// A connection is closed if it has not proved the secret within this time.
inline constexpr std::chrono::seconds kHandshakeLimit{10};

struct Address {
  std::string host;
  std::uint16_t port = 0;

  /// Whether `host` is a numeric loopback or wildcard address, which no other host can use.
  [[nodiscard]] bool is_local() const;
  [[nodiscard]] std::string text() const;
};

auto fields(Is<Address> auto& it) { return std::tie(it.host, it.port); }

/// This host's numeric address on the route to `remote`. Nothing is sent. Throws UsageError.
[[nodiscard]] std::string address_towards(const Address& remote);

/// Raises the soft limit on open files to the hard one, and says whether that gained any.
bool raise_descriptor_limit();

/// The bytes that a system call on a socket moved, given its result and `errno`. It throws the
/// errors that a Socket does.
[[nodiscard]] std::size_t count_moved(std::ptrdiff_t result);

/// Errors are Failures, and the peer's closing of the connection is a RemoteFailure.
class Socket {
 public:
  /// Listens on that host alone. With port 0, the system picks one. Throws UsageError.
  [[nodiscard]] static Socket listen(const Address& address);
  /// Begins to connect. Until that has succeeded, `send` and `receive` move nothing.
  [[nodiscard]] static Socket connect(const Address& address);
  /// Waits for a connection to any address of the host. Gives nothing if all of them refuse it.
  [[nodiscard]] static std::optional<Socket> reach(const Address& address);

  Socket(Socket&& other) noexcept : descriptor_(other.release()) {}
  Socket& operator=(Socket&& other) noexcept;
  ~Socket();

  [[nodiscard]] std::optional<Socket> accept() const;
  /// Both return how many bytes they moved.
  [[nodiscard]] std::size_t send(std::span<const std::byte> bytes) const;
  [[nodiscard]] std::size_t receive(std::span<std::byte> bytes) const;

  [[nodiscard]] Address local_address() const;
  [[nodiscard]] int descriptor() const { return descriptor_; }
  /// Gives the descriptor to the caller.
  [[nodiscard]] int release() { return std::exchange(descriptor_, -1); }

 private:
  explicit Socket(int descriptor);
  friend std::string address_towards(const Address& remote);

  int descriptor_;
};

}  // namespace weightcast::control
