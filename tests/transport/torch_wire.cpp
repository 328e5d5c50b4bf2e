#include "transport/torch_wire.hpp"

#include <gtest/gtest.h>

#include <condition_variable>
#include <cstdlib>
#include <deque>
#include <thread>
#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "support/store.hpp"
#include "transport/torch.hpp"

namespace weightcast::test {
namespace {

using Tensors = std::vector<at::Tensor>;
using WorkPtr = c10::intrusive_ptr<c10d::Work>;

/// Calls that start together, and may wait for one another.
struct Batch final : c10d::Work {
  using Work::finish;

  /// Like a device's, this neither blocks nor reports an error.
  bool wait(std::chrono::milliseconds /*timeout*/) override { return true; }

  std::vector<std::function<WorkPtr()>> calls;
};

/// A test double of a device's backend, with Gloo for its wire. Its one stream is a thread, which
/// starts a batch only once the last has finished, so calls in a bad order deadlock.
class DeviceDouble final : public c10d::Backend {
 public:
  DeviceDouble(c10::intrusive_ptr<Backend> gloo, bool coalesces)
      : Backend(gloo->getRank(), gloo->getSize()), gloo_(std::move(gloo)), coalesces_(coalesces) {}

  bool supportsCoalescing() const override { return coalesces_; }
  void startCoalescing() override {
    EXPECT_TRUE(coalesces_);
    open_ = c10::make_intrusive<Batch>();
  }
  WorkPtr endCoalescing() override {
    EXPECT_FALSE(open_->calls.empty());
    return launch(std::move(open_));
  }

  WorkPtr send(Tensors& tensors, int peer, int tag) override {
    EXPECT_EQ(open_.defined(), coalesces_);
    return add([=, this]() mutable { return gloo_->send(tensors, peer, tag); });
  }
  WorkPtr recv(Tensors& tensors, int peer, int tag) override {
    EXPECT_EQ(open_.defined(), coalesces_);
    return add([=, this]() mutable { return gloo_->recv(tensors, peer, tag); });
  }
  WorkPtr broadcast(Tensors& tensors, const c10d::BroadcastOptions& options) override {
    EXPECT_FALSE(open_.defined());
    return add([=, this]() mutable { return gloo_->broadcast(tensors, options); });
  }
  WorkPtr allreduce(Tensors& tensors, const c10d::AllreduceOptions& options) override {
    return gloo_->allreduce(tensors, options);
  }

  void abort() override {
    stream_.request_stop();
    const std::scoped_lock lock(mutex_);
    for (const WorkPtr& work : running_) {
      work->abort();
    }
  }

 private:
  WorkPtr add(std::function<WorkPtr()> call) {
    const auto batch = open_ ? open_ : c10::make_intrusive<Batch>();
    batch->calls.push_back(std::move(call));
    return open_ ? nullptr : launch(batch);
  }

  WorkPtr launch(c10::intrusive_ptr<Batch> batch) {
    const std::scoped_lock lock(mutex_);
    launched_.notify_one();
    return queue_.emplace_back(std::move(batch));
  }

  void run(const std::stop_token& stop) {
    std::unique_lock lock(mutex_);
    while (launched_.wait(lock, stop, [&] { return !queue_.empty(); }) && !stop.stop_requested()) {
      std::exception_ptr error;
      try {
        for (const auto& call : queue_.front()->calls) {
          running_.push_back(call());
        }
        lock.unlock();
        for (const WorkPtr& work : running_) {
          work->wait();
        }
      } catch (const std::exception&) {
        error = std::current_exception();
      }
      if (!lock) {
        lock.lock();
      }
      running_.clear();
      queue_.front()->finish(error);
      queue_.pop_front();
    }
  }

  c10::intrusive_ptr<Backend> gloo_;
  bool coalesces_;
  c10::intrusive_ptr<Batch> open_;
  std::mutex mutex_;
  std::condition_variable_any launched_;
  std::deque<c10::intrusive_ptr<Batch>> queue_;
  std::vector<WorkPtr> running_;
  std::jthread stream_{[this](const std::stop_token& stop) { run(stop); }};
};

}  // namespace

std::unique_ptr<transport::Connector> torch_connector(int rank, int size) {
  transport::TorchGroup group{control::Clients(shared_store()), "wire", rank, size,
                              transport::gloo_factory("127.0.0.1")};
  if (const char* kind = std::getenv("WEIGHTCAST_TEST_DEVICE_DOUBLE")) {
    group.device = c10::kCPU;
    group.make_backend = [make_gloo = group.make_backend,
                          coalesces = std::string_view(kind) == "coalescing"](const auto&... how) {
      return c10::make_intrusive<DeviceDouble>(make_gloo(how...), coalesces);
    };
  }
  return transport::torch_connector(std::move(group));
}

}  // namespace weightcast::test
