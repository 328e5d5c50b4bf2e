#include "endurance/thread_world.hpp"

#include <algorithm>
#include <deque>
#include <map>
#include <mutex>
#include <utility>

#include "base/codec.hpp"
#include "base/text.hpp"
#include "world/backend.hpp"

namespace weightcast::test {
namespace {

using control::Envelope;
using transport::Transfer;

/// From one rank to another. Each has its own lock, as a common one would order all threads, and
/// hide their races.
class Link {
 public:
  /// A channel or a connection has a `stream` to itself.
  void push(std::uint64_t stream, Envelope envelope) {
    const std::scoped_lock lock(mutex_);
    if (!is_cut_) {
      streams_[stream].push_back(std::move(envelope));
    }
  }
  /// Ends the latest stream with an obituary.
  void cut(int from) {
    const std::scoped_lock lock(mutex_);
    if (!std::exchange(is_cut_, true) && !streams_.empty()) {
      streams_.rbegin()->second.push_back({.from = from, .bytes = {}, .is_peer_down = true});
    }
  }
  std::optional<Envelope> pop(std::uint64_t stream) {
    const std::scoped_lock lock(mutex_);
    std::deque<Envelope>& queue = streams_[stream];
    if (queue.empty()) {
      return std::nullopt;
    }
    Envelope envelope = std::move(queue.front());
    queue.pop_front();
    return envelope;
  }

 private:
  std::mutex mutex_;
  std::map<std::uint64_t, std::deque<Envelope>> streams_;
  bool is_cut_ = false;
};

}  // namespace

class ThreadJob::Fabric {
 public:
  explicit Fabric(int size) : size_(size), control_(size * size), data_(size * size) {}

  [[nodiscard]] int size() const { return size_; }
  Link& control(int from, int to) { return control_[from * size_ + to]; }
  Link& data(int from, int to) { return data_[from * size_ + to]; }
  std::uint64_t new_connection() { return ++connections_; }

 private:
  int size_;
  std::vector<Link> control_;
  std::vector<Link> data_;
  std::atomic<std::uint64_t> connections_ = 0;
};

namespace {

/// One rank's place on the fabric.
struct Port {
  std::shared_ptr<ThreadJob::Fabric> fabric;
  int rank;
};

class ThreadChannel final : public control::Channel {
 public:
  ThreadChannel(Port port, std::uint64_t stream) : port_(std::move(port)), stream_(stream) {}

  void send(int to, Bytes bytes) override {
    port_.fabric->control(port_.rank, to).push(stream_, {port_.rank, std::move(bytes)});
  }
  std::optional<Envelope> receive() override {
    for (int from = 0; from < port_.fabric->size(); ++from) {
      if (auto envelope = port_.fabric->control(from, port_.rank).pop(stream_)) {
        return envelope;
      }
    }
    return std::nullopt;
  }
  bool flushed() override { return true; }

 private:
  Port port_;
  std::uint64_t stream_;
};

/// It has no broadcast, which the relay schedule never asks for.
class ThreadConnection final : public transport::Connection {
 public:
  ThreadConnection(Port port, std::uint64_t stream) : port_(std::move(port)), stream_(stream) {}

  void post(transport::Round round) override { rounds_.push_back(std::move(round)); }
  std::size_t poll() override {
    std::size_t completed = 0;
    for (; !rounds_.empty() && advance(rounds_.front()); ++completed) {
      rounds_.pop_front();
    }
    return completed;
  }
  [[nodiscard]] bool established() const override { return true; }
  void abort(std::shared_ptr<void> /*lent*/) noexcept override { rounds_.clear(); }

 private:
  /// Removes the transfers that are done, and says whether all are.
  bool advance(transport::Round& round) {
    std::erase_if(round, [&](const Transfer& transfer) {
      if (transfer.kind == Transfer::Kind::send) {
        port_.fabric->data(port_.rank, transfer.peer)
            .push(stream_, {port_.rank, {transfer.bytes.begin(), transfer.bytes.end()}});
      }
      return transfer.kind == Transfer::Kind::send;
    });
    for (; !round.empty(); round.erase(round.begin())) {
      const auto envelope = port_.fabric->data(round.front().peer, port_.rank).pop(stream_);
      if (!envelope) {
        return false;
      }
      std::ranges::copy(envelope->bytes, round.front().bytes.begin());
    }
    return true;
  }

  Port port_;
  std::uint64_t stream_;
  std::deque<transport::Round> rounds_;
};

class ThreadConnector final : public transport::Connector {
 public:
  explicit ThreadConnector(Port port) : port_(std::move(port)) {}

  [[nodiscard]] device::Memory memory() const override { return device::Memory::host; }
  Bytes make_unique_id() override { return encode(port_.fabric->new_connection()); }
  std::unique_ptr<transport::Connection> connect(const Bytes& unique_id) override {
    return std::make_unique<ThreadConnection>(port_, decode<std::uint64_t>(unique_id));
  }

 private:
  Port port_;
};

class ThreadBackend final : public World::Backend {
 public:
  explicit ThreadBackend(Port port) : port_(std::move(port)) {}

  [[nodiscard]] int rank() const override { return port_.rank; }
  [[nodiscard]] int size() const override { return port_.fabric->size(); }
  [[nodiscard]] std::string host() const override { return text("host", port_.rank); }
  std::unique_ptr<control::Channel> open_channel() override {
    return std::make_unique<ThreadChannel>(port_, channels_++);
  }
  std::unique_ptr<transport::Connector> host_connector(
      const std::vector<int>& /*members*/) override {
    return std::make_unique<ThreadConnector>(port_);
  }
  [[nodiscard]] Transport host_transport() const override { return Transport::torch; }

 private:
  Port port_;
  std::uint64_t channels_ = 0;
};

}  // namespace

ThreadJob::ThreadJob(int size) : fabric_(std::make_shared<Fabric>(size)) {}

World ThreadJob::world(int rank) const {
  return World(std::make_shared<ThreadBackend>(Port{fabric_, rank}));
}

void ThreadJob::declare_dead(int rank) const {
  for (int other = 0; other < fabric_->size(); ++other) {
    if (other != rank) {
      fabric_->control(rank, other).cut(rank);
    }
  }
}

}  // namespace weightcast::test
