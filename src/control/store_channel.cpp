#include "control/store_channel.hpp"

#include <unordered_map>
#include <utility>

#include "base/failure.hpp"

namespace weightcast::control {
namespace {

class StoreChannel final : public Channel {
 public:
  StoreChannel(std::shared_ptr<PostOffice> office, std::uint32_t number,
               std::vector<MemberId> members)
      : office_(std::move(office)), number_(number), members_(std::move(members)) {
    for (int rank = 0; rank < std::ssize(members_); ++rank) {
      ranks_.emplace(members_[rank], rank);
    }
  }
  StoreChannel(const StoreChannel&) = delete;
  StoreChannel& operator=(const StoreChannel&) = delete;
  ~StoreChannel() override { office_->retire(number_); }

  void send(int to, Bytes bytes) override {
    // The coordinator ends a stalled update by telling itself so, even if the store is frozen.
    if (members_.at(to) == office_->id()) {
      office_->keep(number_, std::move(bytes));
    } else {
      office_->send(members_[to], number_, std::move(bytes));
    }
  }

  std::optional<Envelope> receive() override {
    std::optional<Mail> mail = office_->receive(number_);
    if (!mail) {
      return std::nullopt;
    }
    const auto sender = ranks_.find(mail->from);
    if (sender == ranks_.end()) {
      throw Failure("a control message came from outside the World; check who uses the store");
    }
    return Envelope{sender->second, std::move(mail->bytes)};
  }

  bool flushed() override { return office_->flushed(); }
  [[nodiscard]] bool has_hub() const override { return true; }

 private:
  std::shared_ptr<PostOffice> office_;
  std::uint32_t number_;
  std::vector<MemberId> members_;
  std::unordered_map<MemberId, int> ranks_;
};

}  // namespace

std::unique_ptr<Channel> store_channel(std::shared_ptr<PostOffice> office, std::uint32_t number,
                                       std::vector<MemberId> members) {
  return std::make_unique<StoreChannel>(std::move(office), number, std::move(members));
}

}  // namespace weightcast::control
