#include "transport/page_sender.hpp"

#include <fcntl.h>
#include <sys/socket.h>
#include <sys/uio.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <csignal>
#include <utility>

namespace weightcast::transport {
namespace {

/// The most that Linux allows a pipe by default. A smaller one only takes more calls.
constexpr int kPipeBytes = 1 << 20;

/// Returns the bytes moved, or -1 after an error. `splice` has no MSG_NOSIGNAL, so this holds
/// SIGPIPE back on the calling thread, and discards it.
ssize_t splice_without_signal(int pipe, int socket, std::size_t bytes) {
  sigset_t broken_pipe;
  sigset_t before;
  sigemptyset(&broken_pipe);
  sigaddset(&broken_pipe, SIGPIPE);
  pthread_sigmask(SIG_BLOCK, &broken_pipe, &before);
  const ssize_t moved = splice(pipe, nullptr, socket, nullptr, bytes, SPLICE_F_NONBLOCK);
  const bool must_wait = moved < 0 && (errno == EAGAIN || errno == EINTR);
  if (!must_wait && std::cmp_not_equal(moved, bytes)) {
    const timespec no_wait{};
    sigtimedwait(&broken_pipe, nullptr, &no_wait);
  }
  pthread_sigmask(SIG_SETMASK, &before, nullptr);
  return must_wait ? 0 : moved;
}

}  // namespace

std::size_t PageSender::send(const control::Socket& socket, std::span<const std::byte> bytes) {
  if (is_closed_ || (held_ > 0 && holder_ != &socket)) {
    return socket.send(bytes);
  }
  holder_ = &socket;
  const ssize_t moved =
      held_ > 0 || fill(bytes) ? splice_without_signal(pipe_[0], socket.descriptor(), held_) : -1;
  if (moved < 0) {
    close();
    return socket.send(bytes);  // which fails too, and says why, if the socket is the cause
  }
  held_ -= moved;
  return moved;
}

void PageSender::close() noexcept {
  for (int& end : pipe_) {
    if (end >= 0) {
      ::close(std::exchange(end, -1));
    }
  }
  is_closed_ = true;
}

bool PageSender::fill(std::span<const std::byte> bytes) {
  if (pipe_[0] < 0) {
    if (pipe2(pipe_.data(), O_NONBLOCK | O_CLOEXEC) != 0) {
      return false;
    }
    fcntl(pipe_[1], F_SETPIPE_SZ, kPipeBytes);
  }
  const iovec pages{const_cast<std::byte*>(bytes.data()), bytes.size()};  // it only reads them
  held_ = std::max<ssize_t>(vmsplice(pipe_[1], &pages, 1, SPLICE_F_NONBLOCK), 0);
  return held_ > 0;
}

void drop_unsent_on_close(const control::Socket& socket) noexcept {
  const linger at_once{.l_onoff = 1, .l_linger = 0};
  setsockopt(socket.descriptor(), SOL_SOCKET, SO_LINGER, &at_once, sizeof at_once);
}

}  // namespace weightcast::transport
