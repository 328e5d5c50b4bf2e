// The door of an elastic World, with no Broadcaster behind it.
#include "base/failure.hpp"
#include "world/freezer.hpp"
#include "world/lobby.hpp"
#include "world/ranks.hpp"

namespace weightcast::world {
namespace {

using testing::ElementsAre;
using testing::IsEmpty;
using Ranks = std::vector<int>;

std::stop_token stopped() {
  std::stop_source source;
  source.request_stop();
  return source.get_token();
}

void expect_obituary(control::Channel& channel, int rank) {
  const control::Envelope envelope = next_message(channel);
  EXPECT_TRUE(envelope.is_peer_down);
  EXPECT_EQ(envelope.from, rank);
  EXPECT_FALSE(channel.receive());
}

std::future<bool> start_rejoining(const Member& member) {
  return std::async(std::launch::async, [member] { return member->door()->rejoin({}, {}); });
}

class Doors : public testing::Test {
 protected:
  struct Late {
    Member member;
    std::unique_ptr<control::Channel> channel;
  };

  /// Trainer rank 0, which can be frozen, and engine 0.
  void found() {
    std::future<Member> joining = start(store_, engine(0));
    leader_ = start(freezer_.store(), trainer(0, 1, 1), elastic()).get();
    founder_ = joining.get();
    open();
  }

  void open() {
    channel_ = leader_->open_channel();
    leader_->door()->open(encode(42));
  }

  void close_leader() {
    channel_.reset();
    leader_.reset();
  }

  static Late introduce(Member member) {
    Door::Briefing briefing = member->door()->await_briefing(20s, InterruptCheck());
    EXPECT_EQ(briefing.bytes, encode(42));
    member->door()->introduce(encode(member->rank()), 20s, InterruptCheck());
    return {std::move(member), std::move(briefing.channel)};
  }
  Late arrive(const Seat& seat) { return introduce(start(store_, seat).get()); }

  std::vector<Ranks> take() {
    std::vector<Ranks> engines;
    for (const auto& newcomers : leader_->door()->take_engines()) {
      Ranks& ranks = engines.emplace_back();
      for (const Door::Newcomer& newcomer : newcomers) {
        EXPECT_EQ(newcomer.introduction, encode(newcomer.rank));
        ranks.push_back(newcomer.rank);
      }
    }
    return engines;
  }

  Store store_ = host_store().store;
  Member leader_;
  Member founder_;
  std::unique_ptr<control::Channel> channel_;
  Freezer freezer_{store_};
};

TEST_F(Doors, ALateEngineIsTakenOnceAllItsRanksAreIntroduced) {
  found();
  EXPECT_FALSE(founder_->door()->came_late());
  const Late first = arrive(engine(5, 1, 2));
  EXPECT_TRUE(first.member->door()->came_late());
  EXPECT_EQ(first.member->rank(), 2);
  EXPECT_EQ(first.member->size(), 3);
  EXPECT_EQ(first.member->engine(), 5);
  const Member second = start(store_, engine(5, 0, 2)).get();
  EXPECT_THAT(take(), IsEmpty());

  const Late introduced = introduce(second);
  EXPECT_THAT(take(), ElementsAre(Ranks{2, 3}));
  EXPECT_THAT(take(), IsEmpty());
  EXPECT_EQ(leader_->size(), 2);
  channel_->send(3, encode(7));
  EXPECT_EQ(next_message(*introduced.channel).bytes, encode(7));
  EXPECT_THAT([&] { introduce(second); }, throws<UsageError>("make a new World"));
}

TEST_F(Doors, ALateRankIsHeardOnlyOnceItIsTaken) {
  found();
  const Member member = start(store_, engine(1)).get();
  const auto channel = member->door()->await_briefing(20s, InterruptCheck()).channel;
  channel->send(0, encode(1));
  channel->send(0, encode(2));
  member->door()->introduce(encode(2), 20s, InterruptCheck());
  EXPECT_FALSE(channel_->receive());
  EXPECT_THAT(take(), ElementsAre(Ranks{2}));
  for (const int word : {1, 2}) {
    const control::Envelope envelope = next_message(*channel_);
    EXPECT_EQ(envelope.from, 2);
    EXPECT_EQ(envelope.bytes, encode(word));
  }
}

TEST_F(Doors, TheBriefingWaitsForTheDoorToOpen) {
  found();
  leader_->door()->close();
  const Member member = start(store_, engine(1)).get();
  EXPECT_THAT([&] { std::ignore = member->door()->await_briefing(200ms, InterruptCheck()); },
              throws<LostRankError>("rank 0 of engine 1", "0.2 s", "Broadcaster"));
  open();
  introduce(member);
}

TEST_F(Doors, NobodyWaitsForTheBriefingOfATrainerThatHasLeft) {
  found();
  const Member member = start(store_, engine(1)).get();
  close_leader();
  EXPECT_THAT([&] { introduce(member); }, throws<LostRankError>("trainer rank 0 left"));
}

TEST_F(Doors, ARestartedRankTakesTheSeatOfTheOldOne) {
  found();
  const Late old = arrive(engine(1, 0, 2));
  const Late other = arrive(engine(1, 1, 2));
  const Late restarted = arrive(engine(1, 0, 2));
  EXPECT_THAT(take(), ElementsAre(Ranks{3, 4}));
  expect_obituary(*old.channel, 0);
  EXPECT_THAT([&] { start_rejoining(old.member).get(); },
              throws<PlanError>("rank 0 of engine 1", "has been replaced"));
}

TEST_F(Doors, AnEngineMayRestartWithAnotherSize) {
  found();
  const std::array old = {arrive(engine(1, 0, 2)), arrive(engine(1, 1, 2))};
  const Late restarted = arrive(engine(1));
  EXPECT_THAT(take(), ElementsAre(Ranks{4}));
}

TEST_F(Doors, SizesThatDisagreeAreRefusedInThatEngineAlone) {
  found();
  const Member first = start(store_, engine(1, 0, 2)).get();
  const auto refused = throws<PlanError>("size of 2", "rank 1 of engine 1 gives 3");
  EXPECT_THAT([&] { start(store_, engine(1, 1, 3)).get(); }, refused);
  EXPECT_THAT([&] { introduce(first); }, refused);
  const Late mended = arrive(engine(1));
  EXPECT_THAT(take(), ElementsAre(Ranks{3}));
}

TEST_F(Doors, AnotherReleaseOrAnImpossibleSeatIsRefused) {
  found();
  const auto apply = [&](const Seat& seat, BuildId build) {
    control::PostOffice office(control::Clients(store_), "weightcast");
    std::ignore = join(office, {{office.id(), seat, "host"}, 20s, {}, build});
  };
  EXPECT_THAT([&] { apply(engine(1), 99); }, throws<PlanError>("build 00000063", "same release"));
  EXPECT_THAT([&] { apply(engine(1, 2, 2), build_id()); }, throws<PlanError>("no rank 2"));
  EXPECT_EQ(arrive(engine(1)).member->rank(), 2);
}

TEST_F(Doors, ALateRankOnLoopbackCannotBeConnectedAcrossHosts) {
  found();
  const Late far = introduce(start(store_, engine(1), patient(), "far").get());
  ASSERT_THAT(take(), ElementsAre(Ranks{2}));
  EXPECT_THAT([&] { std::ignore = leader_->host_connector({0, 2}); },
              throws<UsageError>("rank 0 of engine 1 is on far"));
  EXPECT_NE(leader_->host_connector({0, 1}), nullptr);
}

TEST_F(Doors, EnginesBeyondThoseAwaitedBecomeLateOnes) {
  std::future<Member> leading = start(store_, trainer(0, 2, 1), elastic());
  const std::vector seats = {engine(0, 0, 2), engine(1), engine(2)};
  std::vector engines = start_all(store_, seats);
  std::this_thread::sleep_for(300ms);  // usually they now come before the World forms
  const Member second = start(store_, trainer(1, 2, 1)).get();
  leader_ = leading.get();
  EXPECT_EQ(leader_->size(), 3);
  open();

  std::vector<Late> late;
  for (std::future<Member>& started : engines) {
    if (Member member = started.get(); member->door()->came_late()) {
      late.push_back(introduce(std::move(member)));
    }
  }
  ASSERT_EQ(late.size(), 2);
  EXPECT_THAT(take(), ElementsAre(Ranks{late[1].member->rank()}));
}

TEST_F(Doors, ALateTrainerRankWaitsForANewRankZero) {
  found();
  EXPECT_THAT([&] { start(store_, trainer(1, 2, 0), {.join_timeout = 2s}).get(); },
              throws<PlanError>("trainer rank 1", "only engines join late"));
  StoreOptions options = patient();
  std::future<Member> restarted;
  options.on_wait = [&, calls = 0]() mutable {
    if (++calls == 3) {
      restarted = start(store_, trainer(0, 2, 0), elastic());
    }
  };
  EXPECT_EQ(start(store_, trainer(1, 2, 0), options).get()->rank(), 1);
  EXPECT_EQ(restarted.get()->size(), 2);
}

TEST_F(Doors, AnEngineOutlivesOneTrainerAfterAnother) {
  found();
  for (int size = 2; size <= 3; ++size) {
    auto channel = founder_->open_channel();
    channel_->send(founder_->rank(), encode(size));
    close_leader();
    EXPECT_EQ(next_message(*channel).bytes, encode(size));
    expect_obituary(*channel, 0);
    channel->send(0, {});
    channel.reset();
    EXPECT_FALSE(founder_->door()->rejoin(stopped(), {}));

    std::vector<std::future<Member>> trainers;
    while (std::ssize(trainers) < size) {
      trainers.push_back(
          start(store_, trainer(static_cast<int>(trainers.size()), size, 1), elastic()));
    }
    ASSERT_TRUE(eventually([&] { return founder_->door()->rejoin(stopped(), {}); }));
    EXPECT_EQ(founder_->rank(), size);
    EXPECT_EQ(founder_->size(), size + 1);
    leader_ = trainers[0].get();
    open();
  }
}

TEST_F(Doors, AnEngineThatIsRefusedWaitsForALaterTrainer) {
  found();
  close_leader();
  std::future<Member> hasty =
      start(store_, trainer(0, 2, 1), {.elastic = true, .join_timeout = 2s});
  EXPECT_THAT([&] { start_rejoining(founder_).get(); }, throws<LostRankError>("trainer rank 1"));
  EXPECT_THROW(hasty.get(), LostRankError);

  std::future<bool> rejoined = start_rejoining(founder_);
  leader_ = start(store_, trainer(0, 1, 0), elastic()).get();
  ASSERT_TRUE(rejoined.get());
  EXPECT_TRUE(founder_->door()->came_late());
  open();
  introduce(founder_);
}

TEST_F(Doors, AReplacedTrainerThatThawsDisturbsNobody) {
  found();
  auto channel = founder_->open_channel();
  channel_->send(1, encode(1));
  EXPECT_EQ(next_message(*channel).bytes, encode(1));
  freezer_.freeze();
  channel_->send(1, encode(2));
  Member zombie = std::move(leader_);
  auto zombie_channel = std::move(channel_);

  const std::int64_t keys = store_->getNumKeys();
  std::future<Member> misled = start(store_, engine(1));
  ASSERT_TRUE(eventually([&] { return store_->getNumKeys() > keys; }));
  std::future<Member> restarted = start(store_, trainer(0, 1, 2), elastic());
  expect_obituary(*channel, 0);
  channel.reset();
  ASSERT_TRUE(start_rejoining(founder_).get());
  const Member newcomer = misled.get();
  EXPECT_FALSE(newcomer->door()->came_late());
  leader_ = restarted.get();
  open();

  freezer_.thaw();
  EXPECT_THAT([&] { next_message(*zombie_channel); }, throws<Failure>("another trainer"));
  zombie_channel.reset();
  zombie.reset();
  channel_->send(1, encode(3));
  EXPECT_EQ(next_message(*founder_->open_channel()).bytes, encode(3));
  EXPECT_EQ(arrive(engine(2)).member->rank(), 3);
}

TEST_F(Doors, JoinsAndRestartsLeaveOnlyTheNoticeInTheStore) {
  const auto before = resources();
  found();
  for (int restart = 0; restart < 3; ++restart) {
    arrive(engine(1, 0, 2));  // and leaves before it is taken
    for (const bool is_dropped : {false, true}) {
      Late late = arrive(engine(2));
      const int rank = late.member->rank();
      ASSERT_THAT(take(), ElementsAre(Ranks{rank}));
      if (is_dropped) {
        channel_->write_off(rank);
        expect_obituary(*late.channel, 0);
      } else {
        late = {};
        expect_obituary(*channel_, rank);
        channel_->write_off(rank);
      }
    }
    close_leader();
    std::future<bool> rejoined = start_rejoining(founder_);
    leader_ = start(store_, trainer(0, 1, 1), elastic()).get();
    ASSERT_TRUE(rejoined.get());
    open();
  }
  close_leader();
  founder_.reset();
  EXPECT_THAT(store_->listKeys(), ElementsAre("weightcast/notice/0"));
  EXPECT_TRUE(eventually([&] { return resources() == before; }));
}

}  // namespace
}  // namespace weightcast::world
