#include <torch/csrc/distributed/c10d/FileStore.hpp>

#include "base/text.hpp"
#include "world/lobby.hpp"
#include "world/ranks.hpp"
#include "world/socket.hpp"

namespace weightcast::world {
namespace {

class Joining : public testing::Test {
 protected:
  template <typename ErrorType>
  void expect_all_throw(const std::vector<Seat>& seats, const StoreOptions& options,
                        const auto&... words) {
    for (std::future<Member>& started : start_all(store_, seats, options)) {
      const std::shared_future<Member> member = started.share();
      EXPECT_THAT([&] { member.get(); }, throws<ErrorType>(words...));
    }
  }

  std::unique_ptr<control::PostOffice> open_office() {
    return std::make_unique<control::PostOffice>(control::Clients(store_), "weightcast");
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
    EXPECT_EQ(members[i]->engine(), engines[i]);
  }
}

TEST_F(Joining, BadArgumentsAreRefusedAtOnce) {
  const auto joining = [&](const Seat& seat, const StoreOptions& options = {}) {
    return [=, this] { std::ignore = store_backend(store_, seat, options, "host"); };
  };
  EXPECT_THAT(joining(trainer(2, 2, 1)), throws<UsageError>("no trainer rank 2", "size of 2"));
  EXPECT_THAT(joining(trainer(0, 0, 1)), throws<UsageError>("size of 0"));
  EXPECT_THAT(joining(trainer(0, 1, -1)), throws<UsageError>("engines = -1"));
  EXPECT_THAT(joining(engine(3, -1)), throws<UsageError>("no rank -1 of engine 3"));
  EXPECT_THAT(joining(engine(-3)), throws<UsageError>("no engine -3"));
  EXPECT_THAT(joining(engine(0), {.join_timeout = 0s}), throws<UsageError>("join_timeout"));
  EXPECT_THAT(joining(engine(0), {.backend_device = c10::kMeta}),
              throws<UsageError>("give a backend"));
  EXPECT_THAT(joining(engine(0), {.address = ""}), throws<UsageError>("cannot listen on ''"));
  EXPECT_THAT([] { std::ignore = join_engine({}, EngineSeat()); }, throws<UsageError>("null"));
}

TEST_F(Joining, AStoreWithoutQueuesIsRefused) {
  store_ = c10::make_intrusive<c10d::FileStore>(text(testing::TempDir(), control::fresh_id()), 1);
  expect_all_throw<UsageError>({engine(0)}, patient(), "no queues", "TCPStore");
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

TEST(Seating, TheNumberOfEnginesMustBeAgreedAndKept) {
  const auto conflict = [](const std::vector<Seat>& seats) {
    std::vector<Applicant> applicants;
    applicants.reserve(seats.size());
    for (const Seat& seat : seats) {
      applicants.push_back({.seat = seat, .host = "host"});
    }
    return arrange(applicants).conflict.value_or("none");
  };
  EXPECT_THAT(conflict({trainer(0, 2, 1), trainer(1, 2, 3)}),
              testing::HasSubstr("engines = 1, but trainer rank 1 gives 3"));
  EXPECT_THAT(conflict({trainer(0, 1, 1), engine(8), engine(2)}),
              testing::HasSubstr("more came: engine 2, engine 8"));
  EXPECT_EQ(conflict({trainer(0, 1, 2), engine(8), engine(2)}), "none");
}

TEST_F(Joining, AnotherReleaseIsRefusedEverywhere) {
  const std::shared_future<Member> leader = start(store_, trainer(0, 1, 1));
  const auto stranger = [&] {
    const auto office = open_office();
    std::ignore = join(*office, {{office->id(), engine(0), "host"}, 20s, {}, /*build=*/99});
  };
  EXPECT_THAT(stranger, throws<PlanError>("build 00000063", "same release"));
  EXPECT_THAT([&] { leader.get(); }, throws<PlanError>("build 00000063", "same release"));
}

TEST_F(Joining, EveryoneHearsWhoIsAbsent) {
  expect_all_throw<LostRankError>(
      {trainer(0, 2, 2), engine(6, 0, 2)}, {.join_timeout = 1s},
      "trainer rank 1, rank 1 of engine 6, 1 of 2 engines (there is word from engine 6) did not");
}

TEST_F(Joining, SoDoesARankWhoseTimeRunsOutBeforeTheLeaders) {
  const std::shared_future<Member> leader = start(store_, trainer(0, 2, 1));
  const char* const words = "trainer rank 1 did not join within 1 s";
  expect_all_throw<LostRankError>({engine(0)}, {.join_timeout = 1s}, words);
  EXPECT_THAT([&] { leader.get(); }, throws<LostRankError>(words));
}

TEST_F(Joining, WorldsWithDifferentNamesDoNotMeet) {
  const std::shared_future<Member> leader =
      start(store_, trainer(0, 1, 1), {.join_timeout = 300ms});
  expect_all_throw<LostRankError>({engine(0)}, {.name = "other", .join_timeout = 300ms},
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
  const std::shared_future<Member> follower = start(store_, engine(0));
  expect_all_throw<std::logic_error>({trainer(0, 2, 1)}, giving_up(), "Ctrl-C");
  EXPECT_THAT([&] { follower.get(); }, throws<HookError>("trainer rank 0 gave up", "Ctrl-C"));
}

TEST_F(Joining, ARankThatGivesUpFreesItsSeat) {
  std::future<Member> leader = start(store_, trainer(0, 1, 2));
  expect_all_throw<std::logic_error>({engine(0)}, giving_up(), "Ctrl-C");
  const std::vector engines = join_all(store_, {engine(0), engine(1)});
  EXPECT_EQ(leader.get()->size(), 3);
}

TEST_F(Joining, TheNoticeOfADeadLeaderMisleadsNobody) {
  const auto dead = open_office();
  dead->put_up_notice();
  std::future<Member> follower = start(store_, engine(0));
  ASSERT_TRUE(eventually([&] { return dead->receive(kLobbyChannel).has_value(); }));
  const Member leader = start(store_, trainer(0, 1, 1)).get();
  EXPECT_EQ(follower.get()->rank(), 1);
}

TEST_F(Joining, ANameServesOneWorldAfterAnother) {
  const auto join_often = [&](const Seat& seat) {
    return std::async(std::launch::async, [&, seat] {
      std::vector<Member> members;
      while (members.size() < 10) {
        members.push_back(store_backend(store_, seat, patient(), "host"));
      }
      return members;
    });
  };
  auto first = join_often(engine(0));
  auto second = join_often(engine(1));
  const std::vector leaders = join_often(trainer(0, 1, 2)).get();
  for (const std::vector<Member>& engines : {first.get(), second.get()}) {
    for (std::size_t i = 0; i < engines.size(); ++i) {
      engines[i]->open_channel()->send(0, encode(i));
    }
  }
  for (std::size_t i = 0; i < leaders.size(); ++i) {
    const auto channel = leaders[i]->open_channel();
    EXPECT_EQ(next_message(*channel).bytes, encode(i));
    EXPECT_EQ(next_message(*channel).bytes, encode(i));
  }
}

TEST_F(Joining, ALateEngineIsToldOfElasticWorlds) {
  const std::vector members = join_all(store_, {trainer(0, 1, 1), engine(0)});
  EXPECT_EQ(members[1]->door(), nullptr);
  expect_all_throw<LostRankError>({engine(1)}, {.join_timeout = 200ms}, "`elastic`");
}

TEST_F(Joining, GlooOnLoopbackIsRefusedAcrossHosts) {
  std::future<Member> remote = start(store_, engine(0), patient(), "far");
  const Member local = start(store_, trainer(0, 1, 1), patient(), "near").get();
  for (const Member& member : {local, remote.get()}) {
    EXPECT_THAT([&] { std::ignore = member->host_connector({0, 1}); },
                throws<UsageError>("trainer rank 0 is on near", "is on far", "`address`"));
  }
}

TEST(Hosting, AClientWaitsForTheStoreToStart) {
  const std::uint16_t port = Socket::bind("127.0.0.1", 0).port();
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
}  // namespace weightcast::world
