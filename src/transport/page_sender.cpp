#include "transport/page_sender.hpp"

#include <fcntl.h>
#include <sys/socket.h>
#include <sys/uio.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <csignal>
#include <tuple>
#include <utility>

namespace weightcast::transport {
namespace {

/// The most that Linux allows a pipe by default.
constexpr int kPipeBytes = 1 << 20;
/// How a sandbox or an old kernel refuses `splice`.
constexpr std::array kRefusals = {EINVAL, ENOSYS, EPERM, EACCES, EOPNOTSUPP};

/// Gives the result and the `errno` of `splice`. That has no MSG_NOSIGNAL, so this holds SIGPIPE
/// back on the calling thread, and discards it.
ssize_t splice_without_signal(int pipe, int socket, std::size_t bytes) {
  sigset_t broken_pipe;
  sigset_t before;
  sigemptyset(&broken_pipe);
  sigaddset(&broken_pipe, SIGPIPE);
  pthread_sigmask(SIG_BLOCK, &broken_pipe, &before);
  const ssize_t moved = splice(pipe, nullptr, socket, nullptr, bytes, SPLICE_F_NONBLOCK);
  const int error = errno;
  const bool must_wait = moved < 0 && (error == EAGAIN || error == EINTR);
  if (!must_wait && std::cmp_not_equal(moved, bytes)) {
    const timespec no_wait{};
    sigtimedwait(&broken_pipe, nullptr, &no_wait);
  }
  pthread_sigmask(SIG_SETMASK, &before, nullptr);
  errno = error;
  return moved;
}

}  // namespace

std::size_t PageSender::send(const control::Socket& socket, std::span<const std::byte> bytes) {
  if (is_closed_ || (held_ > 0 && holder_ != &socket)) {
    return socket.send(bytes);
  }
  holder_ = &socket;
  if (held_ > 0 || fill(bytes)) {
    const ssize_t result = splice_without_signal(pipe_[0], socket.descriptor(), held_);
    const bool is_forbidden = result < 0 && std::ranges::count(kRefusals, errno) > 0;
    if (!is_forbidden) {
      const std::size_t moved = control::count_moved(result);
      held_ -= moved;
      return moved;
    }
  }
  close();
  return socket.send(bytes);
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
  // A user who has too many pipes gets a tiny one, whose many calls would cost more than a copy.
  if (pipe_[0] < 0 && (pipe2(pipe_.data(), O_NONBLOCK | O_CLOEXEC) != 0 ||
                       fcntl(pipe_[1], F_SETPIPE_SZ, kPipeBytes) < 0)) {
    return false;
  }
  const iovec pages{const_cast<std::byte*>(bytes.data()), bytes.size()};  // it only reads them
  held_ = std::max<ssize_t>(vmsplice(pipe_[1], &pages, 1, SPLICE_F_NONBLOCK), 0);
  return held_ > 0;
}

void drop_unsent(const control::Socket& socket) noexcept {
  // SO_LINGER would act only at the last close, and a forked child may hold the descriptor too.
  const sockaddr nowhere{.sa_family = AF_UNSPEC, .sa_data = {}};
  std::ignore = connect(socket.descriptor(), &nowhere, sizeof nowhere);
}

}  // namespace weightcast::transport
