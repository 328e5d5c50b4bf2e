#include "transport/tcp.hpp"

#include <poll.h>
#include <sys/socket.h>

#include <algorithm>
#include <ranges>
#include <set>

#include "base/failure.hpp"
#include "transport/flows.hpp"
#include "transport/page_sender.hpp"

namespace weightcast::transport {
namespace {

using control::Socket;
using Addresses = std::map<int, control::Address>;

/// A token holds the connection's id and both ranks, followed by a signature of them.
constexpr std::size_t kTokenHead = sizeof(std::uint64_t) + (2 * sizeof(int));
constexpr std::size_t kTokenBytes = kTokenHead + sizeof(control::Tag);
constexpr std::size_t kTcpSegmentBytes = std::size_t{1} << 20U;
/// A sleeping receiver wakes once this much has arrived. Half or twice as much measured slower.
constexpr std::size_t kBytesToWake = std::size_t{128} << 10U;

/// Adds what has arrived of a token, and says whether it is complete.
bool read_token(const Socket& socket, Bytes& token) {
  Bytes rest(kTokenBytes - token.size());
  rest.resize(rest.empty() ? 0 : socket.receive(rest));
  token.insert(token.end(), rest.begin(), rest.end());
  return token.size() == kTokenBytes;
}

/// The socket to one peer, and the flows that wait for it.
struct TcpPeer {
  std::optional<Socket> socket;
  Bytes unsent;    ///< of this rank's token
  Bytes expected;  ///< the peer's token
  Bytes heard;
  std::deque<std::shared_ptr<Flow>> sends;
  std::deque<std::shared_ptr<Flow>> receives;
  bool has_lent_pages = false;
  int bytes_to_wake = 1;  ///< the socket's SO_RCVLOWAT

  /// Whether this rank's token has been sent, and the peer's has arrived and is right.
  [[nodiscard]] bool is_greeted() const { return unsent.empty() && heard == expected; }

  /// Sends and receives what it can of the tokens, and returns `is_greeted`.
  bool greet() {
    if (!unsent.empty()) {
      unsent.erase(unsent.begin(),
                   unsent.begin() + static_cast<std::ptrdiff_t>(socket.value().send(unsent)));
    }
    if (unsent.empty() && read_token(socket.value(), heard) && !is_greeted()) {
      throw Failure("a process without the job's secret listens at that rank's address");
    }
    return is_greeted();
  }

  /// Moves one segment of the first flow, and says whether any bytes moved.
  bool move(std::deque<std::shared_ptr<Flow>>& flows, PageSender& pages) {
    if (flows.empty()) {
      return false;
    }
    Flow& flow = *flows.front();
    const std::span<std::byte> bytes = flow.next_segment(kTcpSegmentBytes);
    if (bytes.empty()) {
      return false;
    }
    std::size_t count = 0;
    if (flow.transfer.kind == Transfer::Kind::receive) {
      count = socket.value().receive(bytes);
    } else if (flow.transfer.stays_unchanged) {
      has_lent_pages = true;
      count = pages.send(socket.value(), bytes);
    } else {
      count = socket.value().send(bytes);
    }
    flow.finished = flow.started += count;
    if (flow.done()) {
      flows.pop_front();
    }
    return count > 0;
  }

  /// Readies the socket for `ppoll`, and gives the events on which a flow can move.
  pollfd prepare_to_wait() {
    const auto movable = [](const auto& flows) {
      return flows.empty() ? 0 : flows.front()->next_segment(kTcpSegmentBytes).size();
    };
    const int descriptor = socket.value().descriptor();
    const auto due = static_cast<int>(std::min(movable(receives), kBytesToWake));
    if (due > 0 && std::exchange(bytes_to_wake, due) != due) {
      setsockopt(descriptor, SOL_SOCKET, SO_RCVLOWAT, &due, sizeof due);
    }
    const auto events =
        static_cast<short>((due > 0 ? POLLIN : 0) | (movable(sends) > 0 ? POLLOUT : 0));
    return {.fd = events == 0 ? -1 : descriptor, .events = events, .revents = 0};
  }
};

std::vector<int> ranks_in(const Addresses& addresses) {
  const auto ranks = std::views::keys(addresses);
  return {ranks.begin(), ranks.end()};
}

class TcpConnection final : public FlowConnection {
 public:
  TcpConnection(std::shared_ptr<TcpListener> listener, std::shared_ptr<const Addresses> addresses,
                int rank, std::uint64_t id)
      : FlowConnection(ranks_in(*addresses), rank),
        listener_(std::move(listener)),
        addresses_(std::move(addresses)),
        rank_(rank),
        id_(id) {
    listener_->keep_only(id);
  }

  bool await_work(std::chrono::microseconds limit) override {
    std::vector<pollfd> sockets;
    for (const int rank : busy_) {
      TcpPeer& peer = peers_.at(rank);
      if (!peer.is_greeted()) {
        return false;
      }
      sockets.push_back(peer.prepare_to_wait());
    }
    const auto seconds = std::chrono::floor<std::chrono::seconds>(limit);
    const timespec time{seconds.count(), std::chrono::nanoseconds(limit - seconds).count()};
    return ppoll(sockets.data(), sockets.size(), &time, nullptr) >= 0;
  }

  // The kernel touches a buffer only inside a call, or else keeps its pages, so nothing needs to
  // outlive the sockets.
  void abort(std::shared_ptr<void> /*lent*/) noexcept override {
    pages_.close();
    for (const auto& [rank, peer] : peers_) {
      if (peer.socket && peer.has_lent_pages) {
        drop_unsent(*peer.socket);
      }
    }
    peers_.clear();
  }

 private:
  void start(std::shared_ptr<Flow> flow) override {
    const int rank = flow->transfer.peer;
    const auto [found, is_new] = peers_.try_emplace(rank);
    TcpPeer& peer = found->second;
    if (is_new) {
      peer.unsent = listener_->make_token(id_, rank_, rank);
      peer.expected = listener_->make_token(id_, rank, rank_);
    }
    (flow->transfer.kind == Transfer::Kind::send ? peer.sends : peer.receives).push_back(flow);
    busy_.insert(rank);
  }

  bool advance() override {
    const auto is_awaited = [&](int rank) { return rank < rank_ && !peers_.at(rank).socket; };
    if (std::ranges::any_of(busy_, is_awaited)) {
      listener_->poll();
    }
    bool moved = false;
    std::erase_if(busy_, [&](int rank) {
      TcpPeer& peer = peers_.at(rank);
      moved |= advance(rank, peer);
      return peer.sends.empty() && peer.receives.empty();
    });
    return moved;
  }

  bool advance(int rank, TcpPeer& peer) {
    const auto explain = [&](const Failure& failure) {
      const std::string doing =
          rank > rank_ && peer.heard != peer.expected
              ? text("connecting to rank ", rank, " at ", addresses_->at(rank).text())
              : (peer.sends.empty() ? peer.receives : peer.sends).front()->describe();
      return text(doing, " failed: ", failure.what());
    };
    try {
      if (!peer.socket && rank > rank_) {
        peer.socket = Socket::connect(addresses_->at(rank));
      } else if (!peer.socket) {
        peer.socket = listener_->take(peer.expected);
        peer.heard = peer.socket ? peer.expected : Bytes();
      }
      if (!peer.socket || !peer.greet()) {
        return false;
      }
      const bool has_received = peer.move(peer.receives, pages_);
      return peer.move(peer.sends, pages_) || has_received;
    } catch (const RemoteFailure& failure) {
      throw RemoteFailure(explain(failure));
    } catch (const Failure& failure) {
      throw Failure(explain(failure));
    }
  }

  std::shared_ptr<TcpListener> listener_;
  std::shared_ptr<const Addresses> addresses_;
  int rank_;
  std::uint64_t id_;
  std::map<int, TcpPeer> peers_;
  PageSender pages_;
  std::set<int> busy_;  // the peers that have flows
};

class TcpConnector final : public Connector {
 public:
  TcpConnector(std::shared_ptr<TcpListener> listener, Addresses addresses, int rank)
      : listener_(std::move(listener)),
        addresses_(std::make_shared<Addresses>(std::move(addresses))),
        rank_(rank) {}

  [[nodiscard]] device::Memory memory() const override { return device::Memory::host; }
  [[nodiscard]] bool takes_any_buffer() const override { return true; }
  Bytes make_unique_id() override { return encode(control::random_id()); }
  std::unique_ptr<Connection> connect(const Bytes& unique_id) override {
    return std::make_unique<TcpConnection>(listener_, addresses_, rank_,
                                           decode<std::uint64_t>(unique_id));
  }

 private:
  std::shared_ptr<TcpListener> listener_;
  std::shared_ptr<const Addresses> addresses_;
  int rank_;
};

}  // namespace

TcpListener::TcpListener(const std::string& host, control::Secret secret)
    : listener_(Socket::listen({host})), secret_(std::move(secret)) {}

Bytes TcpListener::make_token(std::uint64_t connection, int from, int to) const {
  Encoder encoder;
  encoder.put(connection);
  encoder.put(from);
  encoder.put(to);
  Bytes token = std::move(encoder).take();
  const control::Tag tag = secret_.sign("transport", token);
  token.insert(token.end(), tag.begin(), tag.end());
  return token;
}

void TcpListener::poll() {
  std::erase_if(unproven_, [&](Unproven& it) {
    return settle(it) || Clock::now() - it.since >= control::kHandshakeLimit;
  });
  for (std::size_t count = 0; count < control::kMaxUnproven; ++count) {
    if (unproven_.size() == control::kMaxUnproven) {
      if (Clock::now() - unproven_.front().since < control::kTimeToProve) {
        return;
      }
      unproven_.pop_front();
    }
    std::optional<Socket> socket = listener_.accept();
    if (!socket) {
      return;
    }
    if (Unproven fresh{std::move(*socket)}; !settle(fresh)) {
      unproven_.push_back(std::move(fresh));
    }
  }
}

bool TcpListener::settle(Unproven& unproven) {
  try {
    if (!read_token(unproven.socket, unproven.token)) {
      return false;
    }
  } catch (const Failure&) {
    return true;  // if a rank made this socket, that rank reports the failure
  }
  const std::span token(unproven.token);
  if (secret_.verify("transport", token.first(kTokenHead), token.subspan(kTokenHead))) {
    proven_.try_emplace(unproven.token, std::move(unproven.socket));
  }
  return true;
}

std::optional<Socket> TcpListener::take(const Bytes& token) {
  auto entry = proven_.extract(token);
  return entry ? std::optional(std::move(entry.mapped())) : std::nullopt;
}

void TcpListener::keep_only(std::uint64_t connection) {
  std::erase_if(proven_, [&](const auto& it) {
    return Decoder(it.first).next<std::uint64_t>() != connection;
  });
}

std::unique_ptr<Connector> tcp_connector(std::shared_ptr<TcpListener> listener, Addresses addresses,
                                         int rank) {
  return std::make_unique<TcpConnector>(std::move(listener), std::move(addresses), rank);
}

}  // namespace weightcast::transport
