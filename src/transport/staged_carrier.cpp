#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <algorithm>
#include <deque>
#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "base/backoff.hpp"
#include "transport/carrier.hpp"

namespace weightcast::transport {
namespace {

using Kind = Transfer::Kind;

at::Tensor on_host(const Transfer& transfer) {
  return at::from_blob(transfer.bytes.data(), {std::ssize(transfer.bytes)}, at::kByte);
}

/// One round at a time: copies to the device, transfers, and copies back.
class StagedCarrier final : public Carrier {
 public:
  StagedCarrier(c10d::Backend& backend, c10::Device device, Wake wake)
      : backend_(backend),
        device_(device),
        wake_(std::move(wake)),
        // The default stream would put the copies in line with the model's own work.
        stream_(c10::impl::VirtualGuardImpl(device.type()).getNewStream(device)) {}

  void post(Round round) override {
    std::ranges::stable_sort(round, {}, [&](const Transfer& it) { return place_of(it); });
    rounds_.push_back(std::move(round));
  }

  std::size_t advance() override {
    if (rounds_.empty()) {
      return 0;
    }
    wake_();  // a device's work can only be polled
    if (!started_) {
      start(rounds_.front());
    }
    if (!std::ranges::all_of(works_, [](const auto& work) { return work->isCompleted(); })) {
      backoff_.pause();
      return 0;
    }
    finish(rounds_.front());
    rounds_.pop_front();
    return 1;
  }

 private:
  /// An order that all ranks share, so that a backend which cannot coalesce does not deadlock:
  /// by the pair of ranks, then by the sender, with the broadcasts last.
  [[nodiscard]] std::tuple<int, int, int> place_of(const Transfer& transfer) const {
    const int rank = backend_.getRank();
    if (transfer.kind == Kind::broadcast) {
      return {backend_.getSize(), 0, 0};
    }
    return {std::min(rank, transfer.peer), std::max(rank, transfer.peer),
            transfer.kind == Kind::send ? rank : transfer.peer};
  }

  [[nodiscard]] bool is_incoming(const Transfer& transfer) const {
    return transfer.kind != Kind::send && transfer.peer != backend_.getRank();
  }

  void start(const Round& round) {
    for (const Transfer& transfer : round) {
      const at::Tensor& copy = copies_.emplace_back(
          at::empty({std::ssize(transfer.bytes)}, at::TensorOptions(at::kByte).device(device_)));
      if (!is_incoming(transfer)) {
        copy.copy_(on_host(transfer));
      }
    }

    const std::size_t pairwise =
        std::ranges::find(round, Kind::broadcast, &Transfer::kind) - round.begin();
    const bool coalesce = pairwise > 0 && backend_.supportsCoalescing();
    if (coalesce) {
      backend_.startCoalescing();
    }
    for (std::size_t i = 0; i < pairwise; ++i) {
      works_.push_back(launch(round[i], copies_[i]));
    }
    if (coalesce) {
      works_ = {backend_.endCoalescing()};  // which stands for them all
    }
    for (std::size_t i = pairwise; i < round.size(); ++i) {
      works_.push_back(launch(round[i], copies_[i]));
    }
    started_ = true;
    backoff_.reset();
  }

  c10::intrusive_ptr<c10d::Work> launch(const Transfer& transfer, const at::Tensor& copy) {
    std::vector tensors{copy};
    if (transfer.kind == Kind::broadcast) {
      return backend_.broadcast(tensors, {.rootRank = transfer.peer});
    }
    return transfer.kind == Kind::send ? backend_.send(tensors, transfer.peer, /*tag=*/0)
                                       : backend_.recv(tensors, transfer.peer, /*tag=*/0);
  }

  void finish(const Round& round) {
    for (const auto& work : works_) {
      // Work that failed counts as completed, and not every backend's `wait` says so.
      if (const std::exception_ptr error = work->exception()) {
        std::rethrow_exception(error);
      }
      work->wait();
    }
    for (std::size_t i = 0; i < round.size(); ++i) {
      if (is_incoming(round[i])) {
        on_host(round[i]).copy_(copies_[i]);
      }
    }
    works_.clear();
    copies_.clear();
    started_ = false;
  }

  c10d::Backend& backend_;
  c10::Device device_;
  Wake wake_;
  c10::StreamGuard stream_;
  std::deque<Round> rounds_;
  // These are for the first round.
  bool started_ = false;
  std::vector<at::Tensor> copies_;
  std::vector<c10::intrusive_ptr<c10d::Work>> works_;
  Backoff backoff_;
};

}  // namespace

std::unique_ptr<Carrier> staged_carrier(c10d::Backend& backend, c10::Device device,
                                        Carrier::Wake wake) {
  return std::make_unique<StagedCarrier>(backend, device, std::move(wake));
}

}  // namespace weightcast::transport
