#include "transport/among.hpp"

#include <algorithm>
#include <utility>

namespace weightcast::transport {
namespace {

int number_among(const std::vector<int>& members, int rank) {
  return static_cast<int>(std::ranges::lower_bound(members, rank) - members.begin());
}

class MemberConnection final : public Connection {
 public:
  MemberConnection(std::unique_ptr<Connection> real, std::vector<int> members)
      : real_(std::move(real)), members_(std::move(members)) {}

  void post(Round round) override {
    for (Transfer& transfer : round) {
      transfer.peer = number_among(members_, transfer.peer);
    }
    real_->post(std::move(round));
  }
  std::size_t poll() override { return real_->poll(); }
  bool await_work(std::chrono::microseconds limit) override { return real_->await_work(limit); }
  [[nodiscard]] bool established() const override { return real_->established(); }
  void abort(std::shared_ptr<void> lent) noexcept override { real_->abort(std::move(lent)); }

 private:
  std::unique_ptr<Connection> real_;
  std::vector<int> members_;
};

class MemberConnector final : public Connector {
 public:
  MemberConnector(std::unique_ptr<Connector> real, std::vector<int> members)
      : real_(std::move(real)), members_(std::move(members)) {}

  [[nodiscard]] device::Memory memory() const override { return real_->memory(); }
  [[nodiscard]] bool takes_any_buffer() const override { return real_->takes_any_buffer(); }
  std::unique_ptr<Fence> make_fence() override { return real_->make_fence(); }
  Bytes make_unique_id() override { return real_->make_unique_id(); }
  std::unique_ptr<Connection> connect(const Bytes& unique_id) override {
    return std::make_unique<MemberConnection>(real_->connect(unique_id), members_);
  }

 private:
  std::unique_ptr<Connector> real_;
  std::vector<int> members_;
};

class NullConnection final : public Connection {
 public:
  void post(Round /*round*/) override { ++posted_; }
  std::size_t poll() override { return std::exchange(posted_, 0); }
  [[nodiscard]] bool established() const override { return true; }
  void abort(std::shared_ptr<void> /*lent*/) noexcept override {}

 private:
  std::size_t posted_ = 0;
};

class NullConnector final : public Connector {
 public:
  [[nodiscard]] device::Memory memory() const override { return device::Memory::host; }
  Bytes make_unique_id() override { return {}; }
  std::unique_ptr<Connection> connect(const Bytes& /*unique_id*/) override {
    return std::make_unique<NullConnection>();
  }
};

}  // namespace

std::unique_ptr<Connector> null_connector() { return std::make_unique<NullConnector>(); }

std::unique_ptr<Connector> connector_among(std::vector<int> members, int rank,
                                           const ConnectorFactory& make) {
  if (!std::ranges::binary_search(members, rank)) {
    return null_connector();
  }
  auto real = make(number_among(members, rank), static_cast<int>(members.size()));
  return std::make_unique<MemberConnector>(std::move(real), std::move(members));
}

}  // namespace weightcast::transport
