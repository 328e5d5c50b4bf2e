// One rank of a meeting of three, with its mail written out in advance.
#include "control/all_gather.hpp"

#include <gmock/gmock.h>

#include <deque>
#include <map>

#include "base/codec.hpp"

namespace weightcast::control {
namespace {

using testing::Each;
using testing::ElementsAre;
using testing::Pair;
using Gathered = std::vector<std::optional<Bytes>>;

Bytes greeting(int rank) { return encode(rank); }
Bytes mourning(int rank) { return encode(-1 - rank); }
Envelope from(int rank) { return {rank, greeting(rank)}; }
Envelope obituary(int rank) { return {rank, {}, true}; }

struct ScriptedChannel final : Channel {
  void send(int to, Bytes bytes) override { sent.emplace(to, std::move(bytes)); }
  std::optional<Envelope> receive() override {
    if (mail.empty()) {
      return std::nullopt;
    }
    Envelope next = std::move(mail.front());
    mail.pop_front();
    return next;
  }
  bool flushed() override { return true; }

  std::deque<Envelope> mail;
  std::multimap<int, Bytes> sent;
};

class AllGather : public testing::Test {
 protected:
  std::vector<Bytes> meet(int rank, std::deque<Envelope> mail) {
    channel.mail = std::move(mail);
    const Objections objections{[] { return std::nullopt; }, mourning};
    return all_gather(channel, rank, 3, greeting(rank), Seconds(5), objections);
  }

  ScriptedChannel channel;
};

TEST_F(AllGather, MailAndDeathsOfRanksThatCameLateAreNoPartOfIt) {
  EXPECT_THAT(meet(0, {from(3), from(2), obituary(3), from(1)}),
              ElementsAre(greeting(0), greeting(1), greeting(2)));
}

TEST_F(AllGather, RankZeroTellsEverybodyOfADeath) {
  EXPECT_THAT(meet(0, {from(1), obituary(2)}), Each(mourning(2)));
  const Bytes news = encode(Gathered(3, mourning(2)));
  EXPECT_THAT(channel.sent, ElementsAre(Pair(1, news), Pair(2, news)));
}

TEST_F(AllGather, TheOthersMindTheDeathOfRankZero) {
  EXPECT_THAT(meet(1, {obituary(0)}), Each(mourning(0)));
}

TEST_F(AllGather, ANeighbourThatEndedOverTheNewsDoesNotHideIt) {
  const Bytes news = encode(Gathered{greeting(0), greeting(1), greeting(2)});
  EXPECT_THAT(meet(1, {obituary(2), {0, news}}),
              ElementsAre(greeting(0), greeting(1), greeting(2)));
}

}  // namespace
}  // namespace weightcast::control
