// One update's messages, deadlines, blame and account. Unless a test says otherwise, ranks 0 and 1
// are the trainer, 2 and 3 one engine, and 4 another.
#include "base/throws.hpp"
#include "commit/examples.hpp"

namespace weightcast::commit::simulation {
namespace {

using namespace std::chrono_literals;
using test::throws;
using testing::DoubleNear;
using testing::Each;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::StartsWith;

TEST(Protocol, EachEngineRunsOnToItsOwnHighestStep) {
  Cluster cluster;
  for (const int rank : {2, 3, 4}) {
    cluster[rank].engine->steps = 1000L * rank;
  }
  EXPECT_FALSE(cluster.attempt().fault);
  const auto limit_of = [&](int rank) { return cluster[rank].orders.at(2).steps; };
  EXPECT_EQ(limit_of(2), limit_of(3));
  EXPECT_EQ(limit_of(3) / 1000, 3);
  EXPECT_EQ(limit_of(4) / 1000, 4);
}

TEST(Protocol, ALongTransferIsNoStallWhileAnybodyMakesProgress) {
  Cluster cluster;
  when(cluster[3], Phase::transfer, [&](Rank& it) { it.toil(cluster.scene.now + (5 * kTimeout)); });
  cluster.attempt();
  EXPECT_THAT(errors(cluster), Each(""));
}

TEST(Protocol, AStuckRankIsBlamedAndNotThoseThatItStarves) {
  Cluster cluster;
  when(cluster[3], Phase::transfer,
       [&](Rank& it) { it.stick(cluster.scene.now + (2 * kTimeout)); });
  cluster.attempt();
  EXPECT_THAT(errors(cluster),
              Each(StartsWith("rank 3 on host3 made no progress while transferring")));
}

TEST(Protocol, ASilentRankIsNamedWithItsHostAndThePhase) {
  for (const Mode mode : {Mode::in_place, Mode::staged}) {
    for (const Phase phase : course_of(mode)) {
      for (const int victim : {0, 1, 3}) {
        Cluster cluster({.mode = mode, .streams = true});
        cluster[2].release();  // or nobody is invited
        // The coordinator falls silent once rank 4 has its order, and the others before they
        // answer.
        when(cluster[victim == 0 ? 4 : victim], phase,
             [&](Rank&) { cluster[victim].freeze(kNever); });
        cluster.request();
        cluster.settle();
        EXPECT_THAT(error_of(cluster[4]),
                    testing::AllOf(StartsWith(text("rank ", victim, " on host", victim)),
                                   HasSubstr(text("while ", doing(phase)))));
      }
    }
  }
}

TEST(Protocol, AnObituaryEndsTheAttemptWithoutWaiting) {
  Cluster cluster;
  when(cluster[3], Phase::pause, [](Rank& it) { it.crash(/*with_obituary=*/true); });
  EXPECT_LT(Seconds(cluster.attempt().stats.seconds), kTimeout);
  EXPECT_THAT(errors(cluster), Each("rank 3 on host3 has died, and was missed while pausing"));
}

TEST(Protocol, TheRollCallBlamesTheDeadRankAndNotItsNeighbours) {
  Cluster cluster;
  when(cluster[3], Phase::transfer, die_unnoticed);
  const Outcome outcome = cluster.attempt();
  EXPECT_THAT(errors(cluster),
              Each(StartsWith("rank 3 on host3 did not answer while transferring")));
  EXPECT_THAT(outcome.fault->message, HasSubstr("lost its connection"));
  EXPECT_LT(Seconds(outcome.stats.phase_seconds.at(Phase::transfer)), kTimeout);
}

TEST(Protocol, TheRollCallBlamesTheRankThatBrokeItsConnectionThoughItsNeighboursSpeakFirst) {
  Cluster cluster;
  when(cluster[3], Phase::transfer, &Rank::break_connection);
  cluster.scene.tamper = [](int from, std::vector<Letter>& letters) {
    std::erase_if(letters, [&](const Letter& letter) {
      const auto* answer = std::get_if<Answer>(&letter.message);
      return from == 3 && answer != nullptr && answer->fault;
    });
  };
  cluster.attempt();
  EXPECT_THAT(errors(cluster), Each(StartsWith("rank 3 lost its connection\nAlso reported: ")));
}

TEST(Protocol, ABrokenConnectionBetweenLiveRanksDropsNobodyAndIsMadeAgain) {
  Cluster cluster({.min_engines = 1});
  when(cluster[4], Phase::transfer, &Rank::break_connection);
  EXPECT_EQ(kind_of(cluster.attempt()), Fault::Kind::transport);
  EXPECT_FALSE(cluster.attempt().fault);
  EXPECT_THAT(served(cluster), Each(2));
}

TEST(Protocol, AFailureToSetTheTransportUpShutsNoGateAndIsMadeGoodByTheNextUpdate) {
  for (const Phase phase : {Phase::connect, Phase::handshake}) {
    for (const auto mishap : {&Rank::break_connection, &Rank::fail}) {
      Cluster cluster;
      cluster[2].release();
      when(cluster[4], phase, mishap);
      EXPECT_TRUE(cluster.attempt().strands_transfers);
      EXPECT_THAT(served(cluster), Each(0));
      EXPECT_FALSE(cluster.attempt().fault);
      EXPECT_THAT(served(cluster), Each(2));
    }
  }
}

TEST(Protocol, APausedRankThatLosesTheCoordinatorServesOnOnlyIfAHandshakeWasStillToCome) {
  for (const bool reconnects : {false, true}) {
    Cluster cluster;
    cluster.attempt();
    if (reconnects) {
      cluster[2].release();
    }
    when(cluster[4], Phase::pause, [&](Rank&) { cluster[0].freeze(kNever); });
    cluster.request();
    cluster.settle();
    EXPECT_EQ(cluster[4].serves(), reconnects ? std::optional<Version>(1) : std::nullopt);
  }
}

TEST(Protocol, ANeighbourGetsTheAddressesOnItsOwnHostAlone) {
  Cluster cluster;
  cluster[2].release();
  cluster.attempt();
  const Order& connect = cluster[3].orders.at(2);
  EXPECT_EQ(connect.phase, Phase::connect);
  EXPECT_THAT(connect.addresses, ElementsAre(testing::Pair(3, encode(3))));
}

TEST(Protocol, ChecksumsThatDifferStopTheCommit) {
  for (const Mode mode : {Mode::in_place, Mode::staged}) {
    Cluster cluster({.mode = mode, .min_engines = 1});
    when(cluster[4], Phase::transfer, &Rank::damage_buckets);
    EXPECT_EQ(kind_of(cluster.attempt()), Fault::Kind::checksum);
    EXPECT_THAT(errors(cluster), Each(HasSubstr("rank 4 on host4 from rank 0 on host0")));
    EXPECT_THAT(served(cluster), Each(mode == Mode::staged ? 0 : kShut));
  }
}

TEST(Protocol, AStagedRankThatVotedAndHeardNoDecisionStaysShut) {
  Cluster cluster({.mode = Mode::staged});
  when(cluster[4], Phase::pause,
       [&](Rank&) { cluster.scene.network.delay(0, 4, cluster.scene.now + (2 * kTimeout)); });
  cluster.attempt();
  EXPECT_EQ(kind_of(cluster[4].outcomes.back()), Fault::Kind::in_doubt);
  EXPECT_THAT(served(cluster), ElementsAre(1, 1, kShut));

  cluster.run_for(2 * kTimeout);
  EXPECT_EQ(kind_of(cluster.attempt({.subset = {{"0"}}})), Fault::Kind::plan);
  cluster.attempt();
  EXPECT_THAT(served(cluster), Each(3));
}

TEST(Protocol, ConnectionsAreAbortedOnlyIfATransferIsCutShort) {
  Cluster cluster;
  when(cluster[3], Phase::transfer, &Rank::fail);
  EXPECT_FALSE(cluster.attempt().strands_transfers) << "a rank that votes no has still relayed";
  when(cluster[3], Phase::transfer, die_unnoticed);
  EXPECT_TRUE(cluster.attempt().strands_transfers);
}

TEST(Protocol, NobodyIsBlamedForTheTimeInWhichAllWereFrozen) {
  Cluster cluster({.min_engines = 1});
  when(cluster[4], Phase::transfer, [&](Rank&) {
    for (Rank& rank : cluster.ranks) {
      rank.freeze(cluster.scene.now + (3 * kTimeout));
    }
  });
  cluster.attempt();
  EXPECT_THAT(errors(cluster), Each(""));
}

TEST(Protocol, IdleTimeHasNoDeadline) {
  Cluster cluster;
  cluster.run_for(10 * kTimeout);
  EXPECT_THAT(errors(cluster), Each("no outcome"));
  cluster.attempt();
  EXPECT_THAT(errors(cluster), Each(""));
}

TEST(Protocol, AnErrandHasNoDeadlineAndTroublesNoEngine) {
  Cluster cluster;
  when(cluster[1], Phase::prepare, [&](Rank& it) { it.stick(cluster.scene.now + (3 * kTimeout)); });
  EXPECT_FALSE(cluster.attempt({.kind = Request::Kind::errand}).fault);
  EXPECT_THAT(cluster[2].orders, testing::IsEmpty());
}

TEST(Protocol, TrainersThatMissedEachOtherAreInStepAtTheNextUpdate) {
  for (const int late : {0, 1}) {
    Cluster cluster;
    cluster[late].train(cluster.scene.now + (2 * kTimeout));
    cluster.attempt();
    EXPECT_THAT(errors(cluster), Each(StartsWith(text("rank ", late))));
    cluster.attempt();
    EXPECT_THAT(errors(cluster), Each(""));
  }
}

TEST(Protocol, TheAccountAddsUpAndNamesTheSlowestRank) {
  Cluster cluster;
  cluster.attempt();  // so that the next has no optional phase
  cluster[3].on_order = [&](const Order& order, Answer& answer) {
    if (order.phase == Phase::transfer) {
      cluster[3].toil(cluster.scene.now + 20s);
      answer.spans = {{"post-process", -20, -1, 64}};
    }
    answer.busy_seconds = 4;
    answer.stats.bytes_received = 64;
  };
  cluster[4].on_order = [](const Order& order, Answer& answer) {
    answer.busy_seconds = order.phase == Phase::hold ? 19 : 0;
    answer.stats.bytes_received = 32;
  };
  const UpdateStats stats = cluster.attempt().stats;

  double sum = 0;
  for (const auto& [phase, seconds] : stats.phase_seconds) {
    EXPECT_EQ(seconds >= 20, phase == Phase::transfer);
    sum += seconds;
  }
  EXPECT_THAT(sum, DoubleNear(stats.seconds, 1e-9));
  EXPECT_EQ(stats.slowest_rank, 3);
  EXPECT_EQ(stats.slowest_seconds, 20);
  EXPECT_EQ(stats.highest.bytes_received, 64);
  EXPECT_EQ(stats.engines, 2);

  const Span& span = stats.spans.at(3).at(0);
  EXPECT_THAT(span.end - span.begin, DoubleNear(19, 1e-9));
  EXPECT_GT(span.begin, 0) << "it counts from the announcement";
  EXPECT_LT(span.end, stats.seconds);
  EXPECT_THAT(cluster[1].outcomes.back().stats.spans, testing::IsEmpty());
}

TEST(Refusal, AMessageOfAnotherJobOrBuildOrLengthIsNotUnsealed) {
  const Bytes sound = seal(7, LeaderHeartbeat{});
  EXPECT_TRUE(std::holds_alternative<LeaderHeartbeat>(unseal(7, sound)));
  EXPECT_THAT([&] { return unseal(8, sound); }, throws<Failure>("another job"));

  Bytes other = sound;
  other.front() ^= std::byte{1};
  EXPECT_THAT([&] { return unseal(7, other); }, throws<Failure>("this rank runs build"));

  for (std::size_t size = 0; size <= sound.size() + 1; ++size) {
    other = sound;
    other.resize(size);
    if (size != sound.size()) {
      EXPECT_THAT([&] { return unseal(7, other); }, throws<Failure>("malformed"));
    }
  }
}

/// In its second attempt, and in epoch 1 after rank 5 was dropped, all wait for rank 4's vote.
class AtTheVote : public testing::Test {
 protected:
  static constexpr Stamp kNow{2, 1};

  void SetUp() override {
    cluster[5].crash(/*with_obituary=*/true);
    cluster.attempt();
    when(cluster[4], Phase::pause,
         [&](Rank& it) { it.stick(cluster.scene.now + (kTimeout * 3 / 4)); });
    cluster.request();
    cluster.run_until([&] {
      const Order& order = cluster[4].orders.back();
      return order.stamp == kNow && order.phase == Phase::pause;
    });
  }

  void post(int from, int to, const Message& message) {
    cluster.scene.network.send(from, to, seal(cluster.scene.rules.job, message));
  }

  void expect_no_effect() {
    cluster.run_for(kTimeout / 2);
    EXPECT_EQ(cluster[2].orders.back().phase, Phase::pause);
    EXPECT_THAT(served(cluster), Each(kShut));
    cluster.settle();
    EXPECT_THAT(errors(cluster), Each(""));
    EXPECT_THAT(served(cluster), ElementsAre(2, 2, 2, kShut));
  }

  Cluster cluster{{.engines = {2, 1, 1}, .mode = Mode::staged, .min_engines = 1}};
};

TEST_F(AtTheVote, MessagesOfAnOldEpochOrAttemptAreNotApplied) {
  for (const Stamp old : {Stamp{2, 0}, Stamp{1, 1}}) {
    post(4, 0, Answer{.stamp = old, .phase = Phase::pause});
    post(0, 2, Order{.stamp = old, .phase = Phase::resume});
    post(0, 2, Order{.stamp = old, .phase = Phase::prepare});
    post(0, 2, Outcome{.stamp = old, .fault = Fault()});
  }
  post(4, 0, AbortRequest{.attempt = 1});
  expect_no_effect();
}

TEST_F(AtTheVote, MessagesOfAnotherJobOrBuildAreNotApplied) {
  const Order resume{.stamp = kNow, .phase = Phase::resume};
  Bytes newer = seal(cluster.scene.rules.job, resume);
  newer.front() ^= std::byte{1};
  cluster.scene.network.send(0, 2, newer);
  cluster.scene.network.send(0, 2, seal(cluster.scene.rules.job + 1, resume));
  expect_no_effect();
  EXPECT_EQ(cluster[2].refused, 2);
}

TEST_F(AtTheVote, ARankThatIsNoMemberHasNoSay) {
  for (const int stranger : {5, 40}) {
    post(stranger, 0, Answer{.stamp = kNow, .phase = Phase::pause});
    post(stranger, 0, Heartbeat{.stamp = kNow});
    post(stranger, 0, AbortRequest{.attempt = 2});
    post(stranger, 0, AbortRequest{.attempt = 3});
    post(stranger, 0, Leave{});
  }
  expect_no_effect();
  EXPECT_FALSE(cluster.attempt().fault);
}

TEST_F(AtTheVote, OnlyTheCoordinatorGivesOrdersAndNobodyVotesTwice) {
  post(1, 2, Order{.stamp = kNow, .phase = Phase::resume});
  post(1, 2, Evict{});
  post(1, 2, Leave{});
  post(3, 0, Answer{.stamp = kNow, .phase = Phase::pause});
  post(4, 0, Answer{.stamp = kNow, .phase = Phase::hold});
  expect_no_effect();
}

}  // namespace
}  // namespace weightcast::commit::simulation
