#include "control/store_channel.hpp"

#include <algorithm>
#include <deque>
#include <set>
#include <utility>

#include "base/log.hpp"
#include "base/text.hpp"

namespace weightcast::control {
namespace {

class StoreChannel final : public Channel {
 public:
  StoreChannel(std::shared_ptr<PostOffice> office, std::uint32_t number,
               std::shared_ptr<AddressBook> book)
      : office_(std::move(office)), number_(number), book_(std::move(book)) {}
  StoreChannel(const StoreChannel&) = delete;
  StoreChannel& operator=(const StoreChannel&) = delete;
  ~StoreChannel() override { office_->retire(number_); }

  void send(int to, Bytes bytes) override {
    const std::optional<MemberId> member = book_->member_at(to);
    if (!member) {
      log::debug(text("a control message to rank ", to, " is dropped, as it has no address here"));
    } else if (*member == office_->id()) {
      // The coordinator ends a stalled update by telling itself so, even if the store is frozen.
      office_->keep(number_, std::move(bytes));
    } else {
      office_->send(*member, number_, std::move(bytes));
    }
  }

  std::optional<Envelope> receive() override {
    const std::optional<int> lost = find_unmourned();  // first, so that all its mail is here
    while (std::optional<Mail> mail = next_mail()) {
      if (const std::optional<int> rank = book_->rank_of(mail->from)) {
        return Envelope{*rank, std::move(mail->bytes)};
      }
      const auto report = std::exchange(expects_strays_, true) ? log::debug : log::warn;
      report("a control message from a process that is not in the World was refused");
    }
    if (!lost) {
      return std::nullopt;
    }
    mourned_.insert(*lost);
    return Envelope{.from = *lost, .bytes = {}, .is_peer_down = true};
  }

  bool flushed() override { return office_->flushed(); }

  /// A founder may yet meet the others on a later channel.
  void write_off(int rank) override {
    const std::optional<MemberId> member = book_->member_at(rank);
    if (!member || *member == office_->id()) {
      return;
    }
    if (book_->is_founder(rank)) {
      office_->write_off(*member);
    } else {
      // Once a member has no rank, another thread may make the office forget that it has left. A
      // dismissal after that would leave a goodbye in the store that nobody collects.
      office_->dismiss(*member);
      book_->remove(*member);
      mourned_.erase(rank);
      expects_strays_ = true;
    }
  }

  [[nodiscard]] bool has_hub() const override { return true; }

 private:
  [[nodiscard]] std::optional<int> find_unmourned() const {
    for (const MemberId member : office_->departed()) {
      if (const std::optional<int> rank = book_->rank_of(member);
          rank && !mourned_.contains(*rank)) {
        return rank;
      }
    }
    return std::nullopt;
  }

  std::optional<Mail> next_mail() {
    while (true) {
      // One sender's mail stays in order, even if the book changes meanwhile.
      std::set<MemberId> waiting;
      const auto due = std::ranges::find_if(early_, [&](const Mail& mail) {
        if (book_->expects(mail.from)) {
          waiting.insert(mail.from);
        }
        return !waiting.contains(mail.from);
      });
      if (due != early_.end()) {
        Mail mail = std::move(*due);
        early_.erase(due);
        return mail;
      }
      std::optional<Mail> mail = office_->receive(number_);
      if (!mail) {
        return std::nullopt;
      }
      early_.push_back(std::move(*mail));
    }
  }

  std::shared_ptr<PostOffice> office_;
  std::uint32_t number_;
  std::shared_ptr<AddressBook> book_;
  std::deque<Mail> early_;  ///< from members that the book expects
  std::set<int> mourned_;
  bool expects_strays_ = false;  ///< after the first, or once a rank has been forgotten
};

}  // namespace

std::unique_ptr<Channel> store_channel(std::shared_ptr<PostOffice> office, std::uint32_t number,
                                       std::shared_ptr<AddressBook> book) {
  return std::make_unique<StoreChannel>(std::move(office), number, std::move(book));
}

}  // namespace weightcast::control
