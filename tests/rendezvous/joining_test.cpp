// How a World over a store forms, and how that fails.
#include <ATen/ops/zeros.h>

#include "base/text.hpp"
#include "rendezvous/ranks.hpp"
#include "weightcast/broadcaster.hpp"

namespace weightcast::test {
namespace {

class Joining : public testing::Test {
 protected:
  template <typename ErrorType>
  void expect_all_throw(const std::vector<Seat>& seats, const StoreOptions& options,
                        const auto&... words) {
    for (std::future<Joined>& started : start_all(store_, seats, options)) {
      const std::shared_future<Joined> member = started.share();
      EXPECT_THAT([&] { member.get(); }, throws<ErrorType>(words...));
    }
  }

  Store store_ = host_store().store;
};

TEST_F(Joining, TheTrainerComesFirstAndThenEachEngineByItsNumber) {
  const std::vector members = join_all(
      store_, {engine(70, 1, 2), trainer(1, 2, 2), engine(70, 0, 2), engine(5), trainer(0, 2, 2)});
  const std::vector ranks = {4, 1, 3, 2, 0};
  const std::vector<std::optional<int>> engines = {70, std::nullopt, 70, 5, std::nullopt};
  for (std::size_t i = 0; i < members.size(); ++i) {
    EXPECT_EQ(members[i]->rank(), ranks[i]);
    EXPECT_EQ(members[i]->size(), 5);
    EXPECT_EQ(members[i]->self().seat.engine, engines[i]);
  }
}

TEST_F(Joining, BadArgumentsAreRefusedAtOnce) {
  const auto joining = [&](const Seat& seat, const StoreOptions& options = patient()) {
    return [=, this] { join(store_, seat, options); };
  };
  EXPECT_THAT(joining(trainer(2, 2, 1)), throws<UsageError>("no trainer rank 2", "size of 2"));
  EXPECT_THAT(joining(trainer(0, 0, 1)), throws<UsageError>("size of 0"));
  EXPECT_THAT(joining(trainer(0, 1, -1)), throws<UsageError>("engines = -1"));
  EXPECT_THAT(joining(engine(3, -1)), throws<UsageError>("no rank -1 of engine 3"));
  EXPECT_THAT(joining(engine(-3)), throws<UsageError>("no engine -3"));
  EXPECT_THAT(joining(engine(0), {.join_timeout = 0s}), throws<UsageError>("join_timeout"));
  EXPECT_THAT(joining(engine(0), {.backend_device = c10::kMeta}),
              throws<UsageError>("give a backend"));
  EXPECT_THAT(joining(engine(0), {.address = "fe80::1", .secret = kSecret}),
              throws<UsageError>("cannot listen on 'fe80::1'"));
  EXPECT_THAT([] { std::ignore = join_engine({}, EngineSeat()); }, throws<UsageError>("null"));
}

// In each of these a seat stays empty, so that no World forms before the conflict is seen.

TEST_F(Joining, ASeatTakenTwiceIsRefusedEverywhere) {
  expect_all_throw<PlanError>({trainer(0, 1, 2), engine(4), engine(4)}, patient(),
                              "two processes joined as rank 0 of engine 4");
}

TEST_F(Joining, TwoLeadersAreRefusedEverywhere) {
  expect_all_throw<PlanError>({trainer(0, 2, 1), engine(0), trainer(0, 2, 1)}, patient(),
                              "two processes joined as trainer rank 0");
}

TEST_F(Joining, SizesThatDisagreeAreRefusedEverywhere) {
  expect_all_throw<PlanError>({trainer(0, 1, 1), engine(0, 0, 3), engine(0, 1, 4)}, patient(),
                              "rank 0 of engine 0 gives a size of 3", "rank 1 of engine 0 gives 4");
}

TEST_F(Joining, TooManyEnginesAreRefusedEverywhere) {
  expect_all_throw<PlanError>({trainer(0, 2, 1), engine(8), engine(2)}, patient(),
                              "more came: engine 2, engine 8");
}

TEST_F(Joining, AnotherReleaseIsRefusedEverywhere) {
  const std::shared_future<Joined> leader = start(store_, trainer(0, 1, 1));
  const auto stranger = [&] {
    std::ignore = membership::store_backend(store_, {"host", engine(0)}, patient(), 99);
  };
  EXPECT_THAT(stranger, throws<PlanError>("build 00000063", "same release"));
  EXPECT_THAT([&] { leader.get(); }, throws<PlanError>("build 00000063", "same release"));
}

TEST_F(Joining, EveryoneHearsWhoIsAbsent) {
  expect_all_throw<LostRankError>({trainer(0, 2, 2), engine(6, 0, 2)}, within(1s),
                                  "trainer rank 1, rank 1 of engine 6, 1 of 2 engines (so far, "
                                  "ranks have come from engine 6) did not");
}

TEST_F(Joining, SoDoesARankWhoseTimeRunsOutBeforeTheLeaders) {
  const std::shared_future<Joined> leader = start(store_, trainer(0, 2, 1));
  const char* const words = "trainer rank 1 did not join within 1 s";
  expect_all_throw<LostRankError>({engine(0)}, within(1s), words);
  EXPECT_THAT([&] { leader.get(); }, throws<LostRankError>(words));
}

TEST_F(Joining, WorldsWithDifferentNamesDoNotMeet) {
  const std::shared_future<Joined> leader = start(store_, trainer(0, 1, 1), within(300ms));
  expect_all_throw<LostRankError>({engine(0)},
                                  {.name = "other", .join_timeout = 300ms, .secret = kSecret},
                                  "trainer rank 0 did not answer rank 0 of engine 0");
  EXPECT_THAT([&] { leader.get(); }, throws<LostRankError>("1 of 1 engines did not join"));
}

/// Gives up once it has waited for about a second, which is ample to be heard.
StoreOptions giving_up() {
  StoreOptions options = patient();
  options.on_wait = [calls = std::make_shared<int>()] {
    if (++*calls == 10) {
      throw std::logic_error("Ctrl-C");
    }
  };
  return options;
}

TEST_F(Joining, EveryoneHearsWhyTheLeaderGaveUp) {
  const std::shared_future<Joined> follower = start(store_, engine(0));
  expect_all_throw<std::logic_error>({trainer(0, 2, 1)}, giving_up(), "Ctrl-C");
  EXPECT_THAT([&] { follower.get(); }, throws<HookError>("trainer rank 0 gave up", "Ctrl-C"));
}

TEST_F(Joining, ARankThatGivesUpFreesItsSeat) {
  std::future<Joined> leader = start(store_, trainer(0, 1, 2));
  expect_all_throw<std::logic_error>({engine(0)}, giving_up(), "Ctrl-C");
  const std::vector engines = join_all(store_, {engine(0), engine(1)});
  EXPECT_EQ(leader.get()->size(), 3);
}

TEST_F(Joining, TheRecordOfADeadLeaderMisleadsNobody) {
  join(store_, trainer(0, 1, 0), elastic());
  std::future<Joined> follower = start(store_, engine(0));
  EXPECT_EQ(follower.wait_for(300ms), std::future_status::timeout);
  const Joined leader = start(store_, trainer(0, 1, 1)).get();
  EXPECT_EQ(follower.get()->rank(), 1);
}

TEST_F(Joining, ANameServesOneWorldAfterAnother) {
  const auto join_often = [&](const Seat& seat) {
    return std::async(std::launch::async, [&, seat] {
      std::vector<Joined> members;
      while (members.size() < 10) {
        members.push_back(join(store_, seat));
      }
      return members;
    });
  };
  auto first = join_often(engine(0));
  auto second = join_often(engine(1));
  const std::vector leaders = join_often(trainer(0, 1, 2)).get();
  const std::array followers = {first.get(), second.get()};
  for (std::size_t i = 0; i < leaders.size(); ++i) {
    leaders[i]->open_channel()->send(std::array{1, 2}, encode(i));
    for (const std::vector<Joined>& worlds : followers) {
      EXPECT_EQ(next_message(*worlds[i]->open_channel()).bytes, encode(i));
    }
  }
}

TEST_F(Joining, AClosedWorldLeavesNoThreadDescriptorOrKey) {
  const Footprint before = Footprint::now();
  join_all(store_, {trainer(0, 2, 1), trainer(1, 2, 1), engine(0)});
  expect_all_throw<LostRankError>({trainer(0, 2, 1), engine(0)}, within(300ms), "within 0.3 s");
  EXPECT_TRUE(returns_to(before));
  EXPECT_EQ(store_->getNumKeys(), 0);
}

TEST_F(Joining, ALateEngineIsToldOfElasticWorlds) {
  const std::vector members = join_all(store_, {trainer(0, 1, 1), engine(0)});
  EXPECT_FALSE(members[1]->is_elastic());
  expect_all_throw<LostRankError>({engine(1)}, within(200ms), "`elastic`");
}

TEST_F(Joining, LateEnginesGetNewRanksInTheOrderInWhichTheyCome) {
  const std::vector members = join_all(store_, {trainer(0, 1, 1), engine(0)}, elastic());
  EXPECT_EQ(join(store_, engine(5, 1, 2))->rank(), 2);
  const Joined late = join(store_, engine(5, 0, 2));
  EXPECT_EQ(late->rank(), 3);
  EXPECT_EQ(late->size(), 4);
  EXPECT_EQ(members[0]->size(), 2);
  std::ignore = late->open_channel();
  EXPECT_THAT([&] { std::ignore = late->open_channel(); }, throws<UsageError>("a new World"));
}

TEST_F(Joining, EnginesBeyondThoseAwaitedBecomeLateOnes) {
  std::vector started =
      start_all(store_, {trainer(0, 2, 1), engine(0, 0, 2), engine(1), engine(2)}, elastic());
  std::this_thread::sleep_for(300ms);  // so that they usually come before the World forms
  EXPECT_EQ(join(store_, trainer(1, 2, 1))->size(), 3);
  const std::array members = {started[0].get(), started[1].get(), started[2].get(),
                              started[3].get()};
  EXPECT_GT(members[1]->rank(), 2);
  EXPECT_EQ(members[1]->rank() + members[2]->rank() + members[3]->rank(), 2 + 3 + 4);
}

TEST_F(Joining, OfTwoProcessesWithOneSeatInAnElasticWorldOneIsRefusedAlone) {
  std::vector started = start_all(store_, {trainer(0, 1, 2), engine(0), engine(0)}, elastic());
  const auto is_ready = [&](int it) {
    return started[it].wait_for(0s) == std::future_status::ready;
  };
  ASSERT_TRUE(eventually([&] { return is_ready(1) || is_ready(2); }));
  const std::shared_future<Joined> refused = started[is_ready(1) ? 1 : 2].share();
  EXPECT_THAT([&] { refused.get(); }, throws<PlanError>("rank 0 of engine 0", "has been replaced"));
  EXPECT_EQ(join(store_, engine(1))->size(), 3);
}

TEST_F(Joining, ALateTrainerRankWaitsForANewRankZero) {
  const Joined old = join(store_, trainer(0, 1, 0), elastic());
  expect_all_throw<PlanError>({trainer(1, 2, 0)}, within(1s), "trainer rank 1",
                              "only engines join late");
  std::future<Joined> late = start(store_, trainer(1, 2, 0));
  EXPECT_EQ(late.wait_for(200ms), std::future_status::timeout);
  const Joined restarted = join(store_, trainer(0, 2, 0), elastic());
  EXPECT_EQ(late.get()->rank(), 1);
}

TEST_F(Joining, AnEngineWhoseNextTrainerFailsToFormWaitsForALaterOne) {
  std::vector members = join_all(store_, {trainer(0, 1, 1), engine(0)}, elastic());
  members[0].reset();
  const auto rejoin = [&] { return members[1]->rejoin({}, {}); };
  std::future<Joined> hasty = start(store_, trainer(0, 2, 1), elastic(1s));
  EXPECT_THAT(rejoin, throws<LostRankError>("trainer rank 1"));
  EXPECT_THROW(hasty.get(), LostRankError);

  const Joined later = join(store_, trainer(0, 1, 0), elastic());
  EXPECT_TRUE(rejoin());
}

/// Rank 0 trains, and any other rank is an engine.
std::shared_future<void> start_broadcaster(const Joined& member) {
  return std::async(std::launch::async, [world = World(member)] {
    const Shard shard = Shard::whole("w", at::zeros({4}));
    const Options options{.join_timeout = 100s};
    if (world.rank() == 0) {
      const Broadcaster sender(world, Trainer{.shards = {shard}}, options);
    } else {
      const Rollout rollout{.parameters = {Parameter::from_shards("w", {shard})}};
      const Broadcaster receiver(world, rollout, options);
    }
  });
}

TEST_F(Joining, ARankThatGoesWithoutABroadcasterIsNamedToAllTheOthers) {
  for (const int gone : {0, 2}) {
    std::vector members = join_all(store_, {trainer(0, 1, 2), engine(0), engine(1)});
    const std::array survivors = {start_broadcaster(members[1]),
                                  start_broadcaster(members[2 - gone])};
    members[gone].reset();
    for (const std::shared_future<void>& survivor : survivors) {
      EXPECT_THAT([&] { survivor.get(); }, throws<RankError>(text("rank ", gone, " has left")));
    }
  }
}

TEST_F(Joining, ALateEngineWaitsForTheTrainersBroadcasterButNotForATrainerThatHasGone) {
  Joined leader = join(store_, trainer(0, 1, 0), elastic());
  const std::shared_future<void> late = start_broadcaster(join(store_, engine(0)));
  EXPECT_EQ(late.wait_for(200ms), std::future_status::timeout);
  leader.reset();
  EXPECT_THAT([&] { late.get(); }, throws<LostRankError>("rank 0 has left"));
}

TEST_F(Joining, LoopbackIsRefusedAcrossHosts) {
  std::future<Joined> remote = start(store_, engine(0), patient(), "far");
  const Joined local = join(store_, trainer(0, 1, 1), patient(), "near");
  for (const auto& started : {start_broadcaster(local), start_broadcaster(remote.get())}) {
    EXPECT_THAT([&] { started.get(); },
                throws<UsageError>("trainer rank 0 is on near", "is on far", "`address`"));
  }
}

TEST(Hosting, AClientWaitsForTheStoreToStart) {
  const std::uint16_t port = control::Socket::listen({"127.0.0.1"}).local_address().port;
  EXPECT_THAT([&] { std::ignore = connect_store("127.0.0.1", port, {.join_timeout = 100ms}); },
              throws<LostRankError>("no store answered", text(port)));

  HostedStore hosted;
  StoreOptions options = patient();
  options.on_wait = [&] { hosted = hosted.store ? hosted : host_store("127.0.0.1", port); };
  connect_store("127.0.0.1", port, options)->set("key", std::string("value"));
  EXPECT_EQ(hosted.store->get_to_str("key"), "value");
}

TEST(Hosting, APortInUseIsRefused) {
  const HostedStore first = host_store();
  EXPECT_THAT([&] { std::ignore = host_store("127.0.0.1", first.port); },
              throws<UsageError>(text(first.port), "in use"));
}

}  // namespace
}  // namespace weightcast::test
