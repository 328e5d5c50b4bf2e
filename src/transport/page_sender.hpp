// Sends memory over TCP without copying it. The kernel takes references to its pages, by way of a
// pipe, and reads them until the peer has received the bytes.
#pragma once

#include <array>
#include <cstddef>
#include <span>

#include "control/socket.hpp"

namespace weightcast::transport {

/// One pipe serves all sockets. Whatever cannot use it is copied.
class PageSender {
 public:
  PageSender() = default;
  PageSender(const PageSender&) = delete;
  PageSender& operator=(const PageSender&) = delete;
  ~PageSender() { close(); }

  /// Like `Socket::send`. If it leaves some of the bytes, the next call for that socket, which must
  /// not have moved, begins with those.
  [[nodiscard]] std::size_t send(const control::Socket& socket, std::span<const std::byte> bytes);
  /// Drops what is in the pipe. From now on, all bytes are copied.
  void close() noexcept;

 private:
  /// Returns false if the system does not allow it.
  bool fill(std::span<const std::byte> bytes);

  std::array<int, 2> pipe_{-1, -1};
  bool is_closed_ = false;
  std::size_t held_ = 0;  // the bytes in the pipe, which are for this socket:
  const control::Socket* holder_ = nullptr;
};

/// Resets the connection. A socket that is only closed goes on sending, and would read pages that
/// may have found other uses.
void drop_unsent(const control::Socket& socket) noexcept;

}  // namespace weightcast::transport
