#include "transport/stand_in_backend.hpp"

#include <gtest/gtest.h>

#include <atomic>
#include <deque>
#include <numeric>
#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "base/failure.hpp"
#include "support/eventually.hpp"
#include "transport/tcp.hpp"

namespace weightcast::test {
namespace {

using Tensors = std::vector<at::Tensor>;
using WorkPtr = c10::intrusive_ptr<c10d::Work>;
using Kind = transport::Transfer::Kind;

const control::Secret& secret() {
  static const control::Secret it("the stand-in's secret");
  return it;
}

std::unique_ptr<transport::Connection> connect(c10d::Store& store, const std::string& name,
                                               int rank, int size) {
  const auto listener = std::make_shared<transport::TcpListener>("127.0.0.1", secret());
  std::map<int, control::Address> addresses;
  store.set(text(name, rank), text(listener->address().port));
  for (int peer = 0; peer < size; ++peer) {
    addresses[peer] = {"127.0.0.1",
                       static_cast<std::uint16_t>(std::stoi(store.get_to_str(text(name, peer))))};
  }
  return transport::tcp_connector(listener, addresses, rank)->connect(encode(std::uint64_t{1}));
}

/// Operations that start together. They advance only while they are polled.
struct Batch final : c10d::Work {
  using Work::finish;

  bool isCompleted() override {
    advance();
    return Work::isCompleted();
  }
  /// A device's backend neither blocks here nor reports an error.
  bool wait(std::chrono::milliseconds /*timeout*/) override {
    for (const Backoff backoff; blocks && !is_aborted && !isCompleted();) {
      backoff.pause();
    }
    return !blocks || (!is_aborted && Work::wait());
  }
  void abort() override { is_aborted = true; }

  std::function<void()> advance;
  bool blocks = false;
  std::atomic<bool> is_aborted = false;
  Tensors tensors;
  transport::Round data;
  transport::Round receipts;  ///< a byte from each receiver to its sender
};

class StandIn final : public c10d::Backend {
 public:
  StandIn(BackendKind kind, const Store& store, int rank, int size)
      : Backend(rank, size),
        kind_(kind),
        data_(connect(*store, "data", rank, size)),
        receipts_(connect(*store, "receipts", rank, size)) {}

  bool supportsCoalescing() const override { return kind_ == BackendKind::coalescing; }
  void startCoalescing() override {
    EXPECT_TRUE(supportsCoalescing());
    open_ = make_batch();
  }
  WorkPtr endCoalescing() override {
    EXPECT_FALSE(open_->data.empty());
    return queue_.emplace_back(std::move(open_));
  }

  WorkPtr send(Tensors& tensors, int peer, int /*tag*/) override {
    return add(Kind::send, peer, tensors.at(0));
  }
  WorkPtr recv(Tensors& tensors, int peer, int /*tag*/) override {
    return add(Kind::receive, peer, tensors.at(0));
  }
  WorkPtr broadcast(Tensors& tensors, const c10d::BroadcastOptions& options) override {
    EXPECT_NE(kind_, BackendKind::host);
    return add(Kind::broadcast, static_cast<int>(options.rootRank), tensors.at(0));
  }
  WorkPtr allreduce(Tensors& tensors, const c10d::AllreduceOptions& /*options*/) override {
    int& sum = *tensors.at(0).data_ptr<int>();
    std::vector<int> terms(size_, sum);
    transport::Round round;
    for (int root = 0; root < size_; ++root) {
      round.push_back({Kind::broadcast, root, std::as_writable_bytes(std::span(&terms[root], 1))});
    }
    data_->post(round);
    EXPECT_TRUE(eventually([&] { return data_->poll() == 1; }));
    sum = std::reduce(terms.begin(), terms.end());
    const auto batch = make_batch();
    batch->finish();
    return batch;
  }
  void abort() override {}  // the sockets close when it is destroyed

 private:
  c10::intrusive_ptr<Batch> make_batch() {
    auto batch = c10::make_intrusive<Batch>();
    batch->advance = [this] { advance(); };
    batch->blocks = kind_ == BackendKind::host;
    return batch;
  }

  WorkPtr add(Kind kind, int peer, const at::Tensor& tensor) {
    EXPECT_EQ(open_.defined(), supportsCoalescing() && kind != Kind::broadcast);
    const auto batch = open_ ? open_ : queue_.emplace_back(make_batch());
    batch->tensors.push_back(tensor);
    batch->data.push_back(
        {kind, peer, {static_cast<std::byte*>(tensor.data_ptr()), tensor.nbytes()}});
    if (kind == Kind::send) {
      batch->receipts.push_back({Kind::receive, peer, receipt_in_});
    } else if (kind == Kind::receive) {
      batch->receipts.push_back({Kind::send, peer, receipt_out_});
    }
    return open_ ? nullptr : batch;
  }

  void advance() {
    try {
      for (; started_ < queue_.size() && (started_ == 0 || kind_ == BackendKind::host);
           ++started_) {
        data_->post(queue_[started_]->data);
        receipts_->post(queue_[started_]->receipts);
      }
      data_done_ += data_->poll();
      receipts_done_ += receipts_->poll();
      for (; data_done_ > 0 && receipts_done_ > 0; --data_done_, --receipts_done_, --started_) {
        queue_.front()->finish();
        queue_.pop_front();
      }
    } catch (const Failure&) {
      for (const auto& batch : std::exchange(queue_, {})) {
        batch->finish(std::current_exception());
      }
    }
  }

  BackendKind kind_;
  std::unique_ptr<transport::Connection> data_;
  std::unique_ptr<transport::Connection> receipts_;
  Bytes receipt_in_ = Bytes(1);
  Bytes receipt_out_ = Bytes(1);
  c10::intrusive_ptr<Batch> open_;
  std::deque<c10::intrusive_ptr<Batch>> queue_;
  // These count from the front of the queue.
  std::size_t started_ = 0;
  std::size_t data_done_ = 0;
  std::size_t receipts_done_ = 0;
};

}  // namespace

BackendFactory stand_in_factory(BackendKind kind) {
  return [kind](const Store& store, int rank, int size, Seconds /*timeout*/) {
    if (kind == BackendKind::missing) {
      throw std::runtime_error("no such device");
    }
    return c10::make_intrusive<StandIn>(kind, store, rank, size);
  };
}

transport::TorchGroup stand_in_group(BackendKind kind, const Store& store, int rank, int size) {
  const std::optional<c10::Device> device =
      kind == BackendKind::coalescing || kind == BackendKind::plain
          ? std::optional(c10::Device(c10::kCPU))
          : std::nullopt;
  return {store, secret(), "test", stand_in_factory(kind), device, rank, size};
}

}  // namespace weightcast::test
