#include "control/tcp_router.hpp"

#include <algorithm>
#include <ranges>

#include "base/failure.hpp"
#include "base/log.hpp"

namespace weightcast::control {

class TcpRouter::TcpChannel final : public Channel {
 public:
  TcpChannel(TcpRouter& router, std::uint32_t number, Inbox& inbox)
      : router_(router), number_(number), inbox_(inbox) {}
  TcpChannel(const TcpChannel&) = delete;
  TcpChannel& operator=(const TcpChannel&) = delete;

  ~TcpChannel() override {
    const std::scoped_lock lock(router_.mutex_);
    router_.inboxes_.erase(number_);
    try {
      const auto peers = std::views::keys(router_.ranks_);
      router_.send({peers.begin(), peers.end()}, number_, {});
    } catch (const std::exception& error) {
      log::warn(error.what());
    }
  }

  void send(std::span<const int> to, const Bytes& bytes) override {
    std::vector<ConnectionId> connections;
    std::unique_lock lock(router_.mutex_);
    for (const int rank : to) {
      if (const auto found = router_.connections_.find(rank); found != router_.connections_.end()) {
        connections.push_back(found->second);
      }
    }
    lock.unlock();
    router_.send(std::move(connections), number_, bytes);
  }

  std::optional<Envelope> receive() override {
    const std::scoped_lock lock(router_.mutex_);
    if (router_.failure_) {
      throw Failure(*router_.failure_);
    }
    if (inbox_.envelopes.empty()) {
      return std::nullopt;
    }
    Envelope envelope = std::move(inbox_.envelopes.front());
    inbox_.envelopes.pop_front();
    return envelope;
  }

  bool flushed() override { return router_.endpoint_.flushed(); }

  bool notify(const std::function<void()>& wake) override {
    const std::scoped_lock lock(router_.mutex_);
    inbox_.wake = wake;
    return true;
  }

  [[nodiscard]] std::optional<Contact> last_contact() const override {
    const std::scoped_lock lock(router_.mutex_);
    if (!router_.connections_.contains(0)) {
      return std::nullopt;
    }
    return Contact{router_.endpoint_.last_heard(), router_.root_seen_stopped_};
  }

 private:
  TcpRouter& router_;
  std::uint32_t number_;
  Inbox& inbox_;
};

void TcpRouter::deliver(Inbox& inbox, Envelope envelope) {
  inbox.envelopes.push_back(std::move(envelope));
  if (inbox.envelopes.size() == 1) {
    // A reader that was woken at once would go back to sleep between the frames of one batch.
    endpoint_.after_batch([this] {
      const std::scoped_lock lock(mutex_);
      wake_channels();
    });
  }
}

void TcpRouter::wake_channels() const {
  for (const auto& [number, inbox] : inboxes_) {
    if (inbox.wake) {
      inbox.wake();
    }
  }
}

TcpRouter::TcpRouter(Secret secret, TcpEndpoint::Handlers rendezvous)
    : rendezvous_(std::move(rendezvous)),
      endpoint_(std::move(secret),
                {std::bind_front(&TcpRouter::route, this), rendezvous_.on_close}) {}

void TcpRouter::send_rendezvous(std::vector<ConnectionId> to, const Bytes& message) {
  send(std::move(to), 0, message);
}

void TcpRouter::assign(int rank, ConnectionId connection, bool is_initial,
                       const std::function<Bytes(std::uint32_t channel)>& welcome) {
  const std::scoped_lock lock(mutex_);
  connections_[rank] = connection;
  ranks_[connection] = rank;
  if (is_initial) {
    initial_.insert(rank);
  }
  if (welcome) {
    const bool is_last_open = inboxes_.contains(next_channel_ - 1);
    send_rendezvous({connection}, welcome(next_channel_ - (is_last_open ? 1 : 0)));
  }
}

void TcpRouter::unassign(ConnectionId connection, Envelope::Kind how) {
  const std::scoped_lock lock(mutex_);
  if (const auto entry = ranks_.extract(connection)) {
    const Envelope loss{.from = entry.mapped(), .kind = how};
    connections_.erase(loss.from);
    for (auto& [number, inbox] : inboxes_) {
      deliver(inbox, loss);
    }
    if (initial_.contains(loss.from)) {
      losses_.push_back(loss);
    }
  }
}

void TcpRouter::restart(std::uint32_t next) {
  const std::scoped_lock lock(mutex_);
  connections_.clear();
  ranks_.clear();
  losses_.clear();
  inboxes_.clear();
  next_channel_ = next;
}

void TcpRouter::fail(const std::string& why) {
  const std::scoped_lock lock(mutex_);
  failure_ = why;
  wake_channels();
}

void TcpRouter::note_root_stopped() {
  const std::scoped_lock lock(mutex_);
  root_seen_stopped_ = Clock::now();
}

bool TcpRouter::has_open_channel() const {
  const std::scoped_lock lock(mutex_);
  return !inboxes_.empty() && inboxes_.begin()->first < next_channel_;
}

std::unique_ptr<Channel> TcpRouter::open_channel() {
  const std::scoped_lock lock(mutex_);
  Inbox& inbox = inboxes_[next_channel_];
  inbox.envelopes.insert(inbox.envelopes.end(), losses_.begin(), losses_.end());
  return std::make_unique<TcpChannel>(*this, next_channel_++, inbox);
}

void TcpRouter::route(ConnectionId connection, std::span<const std::byte> frame) {
  const auto number = Decoder(frame).next<std::uint32_t>();
  const std::span<const std::byte> message = frame.subspan(sizeof number);
  if (number == 0) {
    rendezvous_.on_frame(connection, message);
    return;
  }
  const std::scoped_lock lock(mutex_);
  const auto rank = ranks_.find(connection);
  if (rank != ranks_.end() && (number >= next_channel_ || inboxes_.contains(number))) {
    deliver(inboxes_[number],
            {rank->second, Bytes(message.begin(), message.end()),
             message.empty() ? Envelope::Kind::peer_down : Envelope::Kind::message});
  }
}

void TcpRouter::send(std::vector<ConnectionId> to, std::uint32_t channel, const Bytes& message) {
  Bytes frame = encode(channel);
  frame.insert(frame.end(), message.begin(), message.end());
  endpoint_.send(std::move(to), frame);
}

}  // namespace weightcast::control
