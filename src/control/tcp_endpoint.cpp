#include "control/tcp_endpoint.hpp"

#include <fcntl.h>
#include <netinet/tcp.h>

#include <algorithm>
#include <asio/co_spawn.hpp>
#include <asio/detached.hpp>
#include <asio/io_context.hpp>
#include <asio/ip/tcp.hpp>
#include <asio/steady_timer.hpp>
#include <asio/use_awaitable.hpp>
#include <asio/write.hpp>
#include <atomic>
#include <deque>
#include <future>
#include <set>
#include <thread>
#include <unordered_map>

#include "base/failure.hpp"
#include "base/log.hpp"
#include "control/close_on_fork.hpp"
#include "control/tcp_handshake.hpp"

namespace weightcast::control {
namespace {

using asio::use_awaitable;
using asio::ip::tcp;
using Task = asio::awaitable<void>;
using Frame = std::shared_ptr<const Bytes>;

/// A peer that has not taken a frame in this time may be frozen, so nobody waits for it.
constexpr std::chrono::seconds kWriteLimit{1};
constexpr std::size_t kManyConnections = 128;
constexpr std::size_t kReadBytes = 4096;
/// A connection keeps a buffer of up to this size, so that an ordinary answer takes one read.
constexpr std::size_t kKeptReadBytes = 8 * kReadBytes;

struct TcpConnection {
  TcpConnection(asio::io_context& io, ConnectionId number) : id(number), socket(io), timer(io) {}

  ConnectionId id;
  tcp::socket socket;
  std::optional<CloseOnFork> close_on_fork;  ///< while the socket is open
  asio::steady_timer timer;
  Clock::time_point began = Clock::now();
  std::deque<Frame> frames;  ///< the first is being written, once the handshake is over
  Clock::time_point write_began;
  bool is_proven = false;  ///< the peer has shown that it holds the job's secret
  bool is_closing = false;

  void close() {
    std::error_code ignored;
    std::ignore = socket.shutdown(tcp::socket::shutdown_both, ignored);
    close_on_fork.reset();
    std::ignore = socket.close(ignored);
  }
};
using SharedConnection = std::shared_ptr<TcpConnection>;

void configure(TcpConnection& connection) {
  tcp::socket& socket = connection.socket;
  connection.close_on_fork.emplace(socket.native_handle());
  const auto set = [&](int level, int option, long value) {
    const int number = static_cast<int>(value);
    setsockopt(socket.native_handle(), level, option, &number, sizeof number);
  };
  constexpr int kProbes = 5;
  fcntl(socket.native_handle(), F_SETFD, FD_CLOEXEC);
  set(IPPROTO_TCP, TCP_NODELAY, 1);
  set(SOL_SOCKET, SO_KEEPALIVE, 1);
  set(IPPROTO_TCP, TCP_KEEPIDLE, kHostTimeout.count() / 2);
  set(IPPROTO_TCP, TCP_KEEPINTVL, kHostTimeout.count() / 2 / kProbes);
  set(IPPROTO_TCP, TCP_KEEPCNT, kProbes);
}

/// Only the thread touches the connections. Other threads post work to it.
class EventLoop {
 public:
  EventLoop(Secret secret, TcpEndpoint::Handlers handlers)
      : secret_(std::move(secret)), handlers_(std::move(handlers)) {}

  Task accept(Socket listener, std::uint64_t listener_id) {
    const bool is_v6 = listener.local_address().host.find(':') != std::string::npos;
    acceptor_.assign(is_v6 ? tcp::v6() : tcp::v4(), listener.release());
    close_acceptor_on_fork_.emplace(acceptor_.native_handle());
    for (asio::steady_timer pause(io);;) {
      try {
        if (make_room()) {
          const auto connection = std::make_shared<TcpConnection>(io, 0);
          co_await acceptor_.async_accept(connection->socket, use_awaitable);
          connection->id = next_id++;
          connection->began = Clock::now();
          connections_[connection->id] = connection;
          unproven_.insert(connection->id);
          asio::co_spawn(io, serve(connection, listener_id), asio::detached);
          continue;
        }
      } catch (const std::system_error& error) {
        if (error.code() != asio::error::no_descriptors || !raise_descriptor_limit()) {
          warn(text("rank 0 cannot accept a connection: ", error.code().message(),
                    "; it needs a descriptor for each rank, so check `ulimit -n`"));
        }
      }
      pause.expires_after(kTimeToProve / 4);
      co_await pause.async_wait(use_awaitable);
    }
  }

  Task send_heartbeats() {
    const Frame empty = std::make_shared<Bytes>(encode(std::uint32_t{0}));
    for (asio::steady_timer timer(io);;) {
      timer.expires_after(kTcpHeartbeat);
      co_await timer.async_wait(use_awaitable);
      // A recent frame has served as the heartbeat.
      const Clock::time_point recent = Clock::now() - Clock::duration(kTcpHeartbeat) / 2;
      for (const auto& [id, connection] : connections_) {
        if (connection->is_proven && connection->frames.empty() &&
            connection->write_began < recent) {
          enqueue(id, empty);
        }
      }
    }
  }

  void connect(ConnectionId id, const Address& address, std::uint64_t listener_id,
               Clock::duration delay) {
    const SharedConnection connection = connections_[id] = std::make_shared<TcpConnection>(io, id);
    asio::co_spawn(io, dial(connection, address, listener_id, delay), asio::detached);
  }

  void enqueue(ConnectionId id, const Frame& frame) {
    const auto found = connections_.find(id);
    if (found == connections_.end() || found->second->is_closing) {
      return;
    }
    TcpConnection& connection = *found->second;
    if (!connection.is_proven || !connection.frames.empty()) {
      connection.frames.push_back(frame);
      return;
    }
    // Nearly every frame leaves at once, which costs much less than an asynchronous write.
    std::error_code ignored;
    connection.write_began = Clock::now();
    const std::size_t sent = connection.socket.write_some(asio::buffer(*frame), ignored);
    if (sent < frame->size()) {
      connection.frames.push_back(frame);
      write(found->second, sent);
    }
  }

  void close(ConnectionId id) {
    if (const auto found = connections_.find(id); found != connections_.end()) {
      TcpConnection& connection = *found->second;
      connection.is_closing = true;
      if (connection.frames.empty() || !connection.is_proven) {
        connection.close();
      }
    }
  }

  [[nodiscard]] bool flushed() const {
    const Clock::time_point cutoff = Clock::now() - kWriteLimit;
    return std::ranges::all_of(connections_, [&](const auto& it) {
      return it.second->frames.empty() || it.second->write_began < cutoff;
    });
  }

  /// Runs after the thread has ended. The listener closes first, so that a peer which then checks
  /// whether rank 0 is alive is refused.
  void close_all() {
    if (std::error_code ignored; acceptor_.is_open()) {
      shutdown(acceptor_.native_handle(), SHUT_RDWR);
      close_acceptor_on_fork_.reset();
      std::ignore = acceptor_.close(ignored);
    }
    for (const auto& [id, connection] : connections_) {
      connection->close();
    }
  }

  /// With many peers, waking for each frame would cost more than reading it. The pause is about a
  /// tenth of the time that one message to all of them takes.
  void let_frames_gather() const {
    if (connections_.size() >= kManyConnections) {
      std::this_thread::sleep_for(std::chrono::microseconds(connections_.size()));
    }
  }

  asio::io_context io{1};
  std::atomic<ConnectionId> next_id = 1;
  std::atomic<Clock::time_point> last_heard = Clock::now();

 private:
  /// Says whether another connection may be accepted. See `kMaxUnproven`.
  bool make_room() {
    if (unproven_.size() < kMaxUnproven) {
      return true;
    }
    TcpConnection& oldest = *connections_.at(*unproven_.begin());
    if (Clock::now() - oldest.began < kTimeToProve) {
      return false;
    }
    unproven_.erase(oldest.id);
    oldest.close();
    return true;
  }

  static void limit_handshake(const SharedConnection& connection) {
    connection->timer.expires_after(kHandshakeLimit);
    connection->timer.async_wait([connection](std::error_code cancelled) {
      if (!cancelled && !connection->is_proven) {
        connection->close();
      }
    });
  }

  Task serve(SharedConnection connection, std::uint64_t listener_id) {
    tcp::socket& socket = connection->socket;
    std::error_code ignored;
    const std::string peer = socket.remote_endpoint(ignored).address().to_string();
    configure(*connection);
    limit_handshake(connection);
    Closure closure;
    try {
      co_await shake_hands_as_server(socket, secret_, listener_id);
      co_await read_frames(connection);
    } catch (const Failure& refusal) {
      closure.reason = refusal.what();
      warn(text("rank 0 refused a connection from ", peer, ": ", closure.reason));
      const std::string line = text("weightcast refuses this connection: ", closure.reason, '\n');
      if (!connection->is_proven) {
        std::ignore = socket.write_some(asio::buffer(line), ignored);
      }
    } catch (const std::exception& error) {
      closure.reason = error.what();
    }
    remove(*connection);
    if (connection->is_proven) {
      handlers_.on_close(connection->id, closure);
    }
  }

  Task dial(SharedConnection connection, Address address, std::uint64_t listener_id,
            Clock::duration delay) {
    tcp::socket& socket = connection->socket;
    Closure closure;
    try {
      connection->timer.expires_after(delay);
      co_await connection->timer.async_wait(use_awaitable);
      if (connection->is_closing) {
        throw Failure("the connection was closed before it began");
      }
      const tcp::endpoint remote(asio::ip::make_address(address.host), address.port);
      socket.open(remote.protocol());
      configure(*connection);
      limit_handshake(connection);
      co_await socket.async_connect(remote, use_awaitable);
      closure.was_accepted = true;
      co_await shake_hands_as_client(socket, secret_, listener_id);
      co_await read_frames(connection);
    } catch (const std::system_error& error) {
      const std::error_code code = error.code();
      closure.reason = code == asio::error::operation_aborted ? "no answer" : code.message();
      closure.is_unreachable = code != asio::error::connection_refused &&
                               code != asio::error::connection_reset &&
                               code != asio::error::broken_pipe && code != asio::error::eof;
    } catch (const std::exception& error) {
      closure.reason = error.what();
    }
    remove(*connection);
    handlers_.on_close(connection->id, closure);
  }

  /// Ends only by throwing. The buffer grows as bytes arrive, whatever length a frame announces.
  Task read_frames(SharedConnection connection) {
    connection->socket.non_blocking(true);
    connection->is_proven = true;
    connection->timer.cancel();
    unproven_.erase(connection->id);
    write(connection);
    Bytes buffer(kReadBytes);
    for (std::size_t filled = 0;;) {
      const asio::mutable_buffer room = asio::buffer(buffer) + filled;
      filled += co_await connection->socket.async_read_some(room, use_awaitable);
      last_heard = Clock::now();
      const std::size_t used = deliver(connection->id, std::span(buffer).first(filled));
      if (used > 0) {
        std::copy(buffer.data() + used, buffer.data() + filled, buffer.data());
        filled -= used;
        if (buffer.size() > kKeptReadBytes) {
          buffer = Bytes(buffer.data(), buffer.data() + filled);
        }
      }
      if (buffer.size() < filled + kReadBytes) {
        buffer.resize((2 * filled) + kReadBytes);
      }
    }
  }

  /// Hands over the complete frames, and returns their length.
  [[nodiscard]] std::size_t deliver(ConnectionId id, std::span<const std::byte> bytes) const {
    constexpr std::size_t kPrefix = sizeof(std::uint32_t);
    std::size_t used = 0;
    while (bytes.size() - used >= kPrefix) {
      const auto length = decode<std::uint32_t>(bytes.subspan(used, kPrefix));
      if (length > kMaxFrameBytes) {
        throw Failure(
            text("a control frame has ", length, " bytes, and the limit is ", kMaxFrameBytes));
      }
      if (bytes.size() - used - kPrefix < length) {
        break;
      }
      if (length > 0) {
        handlers_.on_frame(id, bytes.subspan(used + kPrefix, length));
      }
      used += kPrefix + length;
    }
    return used;
  }

  /// A failed write does not close the connection, because the peer's last frames may still be
  /// unread.
  void write(const SharedConnection& connection, std::size_t sent = 0) {
    if (!connection->is_proven || connection->frames.empty()) {
      return;
    }
    const Frame frame = connection->frames.front();
    connection->write_began = Clock::now();
    asio::async_write(connection->socket, asio::buffer(*frame) + sent,
                      [this, connection, frame](std::error_code /*error*/, std::size_t /*bytes*/) {
                        connection->frames.pop_front();
                        if (connection->is_closing && connection->frames.empty()) {
                          connection->close();
                        }
                        write(connection);
                      });
  }

  void remove(TcpConnection& connection) {
    connection.close();
    connection.timer.cancel();
    unproven_.erase(connection.id);
    connections_.erase(connection.id);
  }

  /// At most one line a second, so that a port scanner cannot flood the log.
  void warn(const std::string& message) {
    if (Clock::now() >= next_warning_) {
      next_warning_ = Clock::now() + std::chrono::seconds(1);
      log::warn(message);
    }
  }

  Secret secret_;
  TcpEndpoint::Handlers handlers_;
  tcp::acceptor acceptor_{io};
  std::optional<CloseOnFork> close_acceptor_on_fork_;
  std::unordered_map<ConnectionId, SharedConnection> connections_;
  std::set<ConnectionId> unproven_;
  Clock::time_point next_warning_;
};

}  // namespace

class TcpEndpoint::Loop : public EventLoop {
 public:
  using EventLoop::EventLoop;

  std::thread thread{[this] {
    const auto busy = asio::make_work_guard(io);
    while (!io.stopped()) {
      try {
        io.run_one();
        io.poll();
        let_frames_gather();
      } catch (const std::exception& error) {
        log::warn(text("the control connections met an error: ", error.what()));
      }
    }
  }};
};

TcpEndpoint::TcpEndpoint(Secret secret, Handlers handlers)
    : loop_(std::make_unique<Loop>(std::move(secret), std::move(handlers))) {}

TcpEndpoint::~TcpEndpoint() { stop(); }

Address TcpEndpoint::listen(const std::string& host, std::uint64_t listener_id) {
  Socket listener = Socket::listen({host});
  Address address = listener.local_address();
  asio::co_spawn(loop_->io, loop_->accept(std::move(listener), listener_id), asio::detached);
  asio::co_spawn(loop_->io, loop_->send_heartbeats(), asio::detached);
  return address;
}

ConnectionId TcpEndpoint::connect(Address address, std::uint64_t listener_id,
                                  Clock::duration delay) {
  const ConnectionId id = loop_->next_id++;
  asio::post(loop_->io, [=, this, address = std::move(address)] {
    loop_->connect(id, address, listener_id, delay);
  });
  return id;
}

void TcpEndpoint::send(std::vector<ConnectionId> to, const Bytes& frame) {
  if (frame.size() > kMaxFrameBytes) {
    throw Failure(
        text("a control message has ", frame.size(), " bytes, and the limit is ", kMaxFrameBytes));
  }
  const Frame framed = std::make_shared<Bytes>(encode(frame));
  asio::post(loop_->io, [this, to = std::move(to), framed] {
    for (const ConnectionId id : to) {
      loop_->enqueue(id, framed);
    }
  });
}

void TcpEndpoint::close(ConnectionId connection) {
  asio::post(loop_->io, [this, connection] { loop_->close(connection); });
}

void TcpEndpoint::after_batch(std::function<void()> work) {
  asio::post(loop_->io, std::move(work));
}

bool TcpEndpoint::flushed() const {
  std::packaged_task<bool()> question([this] { return loop_->flushed(); });
  std::future<bool> answer = question.get_future();
  asio::post(loop_->io, [question = std::move(question)]() mutable { question(); });
  return answer.get();
}

Clock::time_point TcpEndpoint::last_heard() const { return loop_->last_heard; }

void TcpEndpoint::stop() {
  if (!loop_->thread.joinable()) {
    return;
  }
  const Clock::time_point deadline = Clock::now() + kWriteLimit;
  for (const Backoff backoff; !flushed() && Clock::now() < deadline;) {
    backoff.pause();
  }
  loop_->io.stop();
  loop_->thread.join();
  loop_->close_all();
}

}  // namespace weightcast::control
