// One update's messages, deadlines, blame and statistics. Unless a test says otherwise, ranks 0 and
// 1 are the trainer, 2 and 3 one engine, and 4 another.
#include "commit/examples.hpp"

namespace weightcast::commit::simulation {
namespace {

using namespace std::chrono_literals;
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
  const auto limit_of = [&](int rank) { return last_task<Pause>(cluster[rank]).steps; };
  EXPECT_EQ(limit_of(2), limit_of(3));
  EXPECT_EQ(limit_of(3) / 1000, 3);
  EXPECT_EQ(limit_of(4) / 1000, 4);
}

TEST(Protocol, ALongTransferIsNoStallWhileAnybodyMakesProgress) {
  Cluster cluster;
  when(cluster[3], Phase::transfer,
       [&](Rank& it) { it.work_slowly(cluster.env.now + (5 * kTimeout)); });
  cluster.attempt();
  EXPECT_THAT(errors(cluster), Each(""));
}

TEST(Protocol, AStuckRankIsBlamedAndNotThoseThatItStarves) {
  Cluster cluster;
  when(cluster[3], Phase::transfer, [&](Rank& it) { it.stick(cluster.env.now + (2 * kTimeout)); });
  cluster.attempt();
  EXPECT_THAT(errors(cluster),
              Each(StartsWith("rank 3 on host3 made no progress while transferring")));
}

TEST(Protocol, ASilentRankIsNamedWithItsHostAndThePhase) {
  for (const Mode mode : {Mode::in_place, Mode::staged}) {
    for (const Phase phase : phases_of(mode)) {
      for (const int victim : {0, 1, 3}) {
        if (phase == (victim == 1 ? Phase::pause : Phase::read)) {
          continue;  // the rank that would get the order has no part in that phase
        }
        Cluster cluster({.mode = mode, .streams = true});
        cluster[2].release();  // so that all ranks reconnect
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

TEST(Protocol, AReportedDeathEndsTheAttemptWithoutWaiting) {
  Cluster cluster;
  when(cluster[3], Phase::pause, [](Rank& it) { it.crash(/*is_reported=*/true); });
  EXPECT_LT(Seconds(cluster.attempt().stats.seconds), kTimeout);
  EXPECT_THAT(errors(cluster), Each("rank 3 on host3 has died, which was noticed while pausing"));
}

TEST(Protocol, TheProbeBlamesTheDeadRankAndNotItsPeers) {
  Cluster cluster;
  when(cluster[3], Phase::transfer, die_unnoticed);
  const Outcome outcome = cluster.attempt();
  EXPECT_THAT(errors(cluster),
              Each(StartsWith("rank 3 on host3 did not answer while transferring")));
  EXPECT_THAT(outcome.fault->message, HasSubstr("lost its connection"));
  EXPECT_LT(Seconds(outcome.stats.phase_seconds.at(Phase::transfer)), kTimeout);
}

TEST(Protocol, TheProbeBlamesTheRankThatBrokeItsConnectionThoughItsPeersSpeakFirst) {
  Cluster cluster;
  when(cluster[3], Phase::transfer, &Rank::break_connection);
  cluster.env.tamper = [](int from, std::vector<Outgoing>& outbox) {
    std::erase_if(outbox, [&](const Outgoing& it) {
      const auto* answer = std::get_if<Answer>(&it.message);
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

TEST(Protocol, AFailureToSetTheTransportUpClosesNoGateAndIsMadeGoodByTheNextUpdate) {
  for (const Phase phase : {Phase::connect, Phase::handshake}) {
    for (const auto injection : {&Rank::break_connection, &Rank::fail}) {
      Cluster cluster;
      cluster[2].release();
      when(cluster[4], phase, injection);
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

TEST(Protocol, ARankGetsTheAddressesOnItsOwnHostAlone) {
  Cluster cluster;
  cluster[2].release();
  cluster.attempt();
  EXPECT_THAT(last_task<Connect>(cluster[3]).addresses, ElementsAre(testing::Pair(3, encode(3))));
}

TEST(Protocol, ChecksumsThatDifferStopTheCommit) {
  for (const Mode mode : {Mode::in_place, Mode::staged}) {
    Cluster cluster({.mode = mode, .min_engines = 1});
    when(cluster[4], Phase::transfer, &Rank::damage_buckets);
    EXPECT_EQ(kind_of(cluster.attempt()), Fault::Kind::checksum);
    EXPECT_THAT(errors(cluster), Each(HasSubstr("rank 4 on host4 from rank 0 on host0")));
    EXPECT_THAT(served(cluster), Each(mode == Mode::staged ? 0 : kClosed));
  }
}

TEST(Protocol, AStagedRankThatVotedAndHeardNoDecisionStaysClosed) {
  Cluster cluster({.mode = Mode::staged});
  when(cluster[4], Phase::pause,
       [&](Rank&) { cluster.env.network.delay(0, 4, cluster.env.now + (2 * kTimeout)); });
  cluster.attempt();
  EXPECT_EQ(kind_of(cluster[4].outcomes.back()), Fault::Kind::in_doubt);
  EXPECT_THAT(served(cluster), ElementsAre(1, 1, kClosed));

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
      rank.freeze(cluster.env.now + (3 * kTimeout));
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

TEST(Protocol, TogetherHasNoDeadlineAndTroublesNoEngine) {
  Cluster cluster;
  when(cluster[1], Phase::prepare, [&](Rank& it) { it.stick(cluster.env.now + (3 * kTimeout)); });
  EXPECT_FALSE(cluster.attempt({.kind = CallKind::together}).fault);
  EXPECT_THAT(cluster[2].orders, testing::IsEmpty());
}

TEST(Protocol, TrainersThatMissedEachOtherAreInStepAtTheNextUpdate) {
  for (const int late : {0, 1}) {
    Cluster cluster;
    cluster[late].train(cluster.env.now + (2 * kTimeout));
    cluster.attempt();
    EXPECT_THAT(errors(cluster), Each(StartsWith(text("rank ", late))));
    cluster.attempt();
    EXPECT_THAT(errors(cluster), Each(""));
  }
}

TEST(Protocol, AfterOneRankDeviatesFromACallTheNextCallSucceeds) {
  using enum Deviation::Kind;
  for (const int rank : {0, 1}) {
    for (const Deviation::Kind kind : {skips, gives_up, calls_otherwise}) {
      SCOPED_TRACE(text("rank ", rank, ", kind ", static_cast<int>(kind)));
      Cluster cluster;
      cluster.request({}, Deviation{rank, kind});
      cluster.settle();
      EXPECT_NE(error_of(cluster[1 - rank]), "");
      EXPECT_THAT(served(cluster), Each(0));
      cluster.attempt();
      EXPECT_THAT(errors(cluster), Each(""));
      EXPECT_THAT(served(cluster), Each(2));
    }
  }
}

TEST(Protocol, ARankThatSkippedACallDoesNotJoinItWhileItsOutcomeIsOnItsWay) {
  // In the first case, the rank has the announcement and none of the heartbeats.
  for (const Time::duration undisturbed : {3 * kTick, kTimeout / 2}) {
    Cluster cluster;
    cluster.request({}, Deviation{1, Deviation::Kind::skips});
    cluster.run_for(undisturbed);
    cluster.env.network.delay(0, 1, cluster.env.now - undisturbed + (3 * kTimeout / 2));
    cluster.run_until([&] { return !cluster[0].outcomes.empty(); });
    cluster.attempt();
    EXPECT_THAT(errors(cluster), Each(""));
    EXPECT_THAT(served(cluster), Each(2));
  }
}

TEST(Protocol, ALateRankIsNotBlamedWhileItWaitsForTheReplyToItsPing) {
  Cluster cluster;
  const Time start = cluster.env.now;
  cluster[1].train(start + (3 * kTimeout / 4));
  cluster.request();
  cluster.run_for(5 * kTimeout / 8);
  cluster.env.network.delay(0, 1, start + (5 * kTimeout / 4));
  cluster.settle();
  EXPECT_THAT(errors(cluster), Each(""));
}

TEST(Protocol, ALateRankWhosePingIsNotAnsweredFailsThatAttemptAlone) {
  const Request together{.kind = CallKind::together};
  Cluster cluster;
  const Time start = cluster.env.now;
  cluster[1].train(start + (kTimeout / 2));
  cluster.request(together);
  cluster.run_for(3 * kTimeout / 8);
  cluster.env.network.isolate(1, start + (2 * kTimeout));
  cluster.run_for(3 * kTimeout);
  EXPECT_THAT(error_of(cluster[1]), HasSubstr("fell silent"));
  EXPECT_FALSE(cluster.attempt(together).fault);
}

TEST(Protocol, RanksThatRetryInLockstepMeetAtTheSecondRetryThoughEveryOutcomeIsLate) {
  const Request together{.kind = CallKind::together};
  Cluster cluster;
  for (std::size_t tries = 1; tries <= 2; ++tries) {
    cluster.request(together, tries == 1 ? std::optional(Deviation{1}) : std::nullopt);
    cluster.run_for(3 * kTimeout / 4);
    cluster.env.network.delay(0, 1, cluster.env.now + (kTimeout / 2));
    cluster.run_until([&] { return cluster[0].outcomes.size() == tries; });
  }
  EXPECT_FALSE(cluster.attempt(together).fault);
}

TEST(Protocol, LateNewsThatARankGaveUpACallFailsNoLaterCall) {
  const Request together{.kind = CallKind::together};
  Cluster cluster;
  cluster.env.network.delay(1, 0, cluster.env.now + (3 * kTimeout / 2));
  cluster.request(together, Deviation{0, Deviation::Kind::skips});
  cluster.run_until([&] { return !cluster[1].outcomes.empty(); });
  when(cluster[3], Phase::prepare, [](Rank& it) { it.fail(); });
  EXPECT_THAT(cluster.attempt().fault.value().message, HasSubstr("a hook threw"));
  EXPECT_FALSE(cluster.attempt(together).fault);
}

TEST(Protocol, TheStatisticsAddUpAndNameTheSlowestRank) {
  Cluster cluster;
  cluster.attempt();  // so that the next has no optional phase
  cluster[3].on_order = [&](const Order& order, Answer& answer) {
    if (order.phase() == Phase::transfer) {
      cluster[3].work_slowly(cluster.env.now + 20s);
      answer.spans = {{"post-process", -20, -1, 64}};
    }
    answer.busy_seconds = 4;
    if (order.phase() == Phase::resume) {
      answer.reply = RankStats{.bytes_received = 64};
    }
  };
  cluster[4].on_order = [](const Order& order, Answer& answer) {
    answer.busy_seconds = order.phase() == Phase::hold ? 19 : 0;
    if (order.phase() == Phase::resume) {
      answer.reply = RankStats{.bytes_received = 32};
    }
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

TEST(Refusal, AMessageOfAnotherBuildOrLengthFailsAJoin) {
  const auto refusal_of = [](const Bytes& bytes) {
    RankProtocol protocol({.timeout = kTimeout}, 1, {});
    protocol.hear({0, bytes}, Time());
    const std::optional<membership::Message> reply = protocol.next_join_message();
    return reply ? std::get<membership::Rejected>(*reply).fault.message : "none";
  };
  const Bytes sound = seal(LeaderHeartbeat{});
  EXPECT_EQ(refusal_of(sound), "none");
  EXPECT_THAT(refusal_of(seal(LeaderHeartbeat{}, build_id() + 1)), HasSubstr("build"));
  for (std::size_t size = 0; size <= sound.size() + 1; ++size) {
    Bytes other = sound;
    other.resize(size);
    if (size != sound.size()) {
      EXPECT_THAT(refusal_of(other), HasSubstr("malformed"));
    }
  }
}

/// In its second attempt, and in epoch 1 after rank 5 was dropped, all wait for rank 4's vote.
class AtTheVote : public testing::Test {
 protected:
  static constexpr Stamp kNow{2, 1};

  void SetUp() override {
    cluster[5].crash(/*is_reported=*/true);
    cluster.attempt();
    when(cluster[4], Phase::pause,
         [&](Rank& it) { it.stick(cluster.env.now + (kTimeout * 3 / 4)); });
    cluster.request();
    cluster.run_until([&] {
      const Order& order = cluster[4].orders.back();
      return order.stamp == kNow && order.phase() == Phase::pause;
    });
  }

  void post(int from, int to, const Message& message) {
    cluster.env.network.send(from, to, seal(message));
  }

  void expect_no_effect() {
    cluster.run_for(kTimeout / 2);
    EXPECT_EQ(cluster[2].orders.back().phase(), Phase::pause);
    EXPECT_THAT(served(cluster), Each(kClosed));
    cluster.settle();
    EXPECT_THAT(errors(cluster), Each(""));
    EXPECT_THAT(served(cluster), ElementsAre(2, 2, 2, kClosed));
  }

  Cluster cluster{{.engines = {2, 1, 1}, .mode = Mode::staged, .min_engines = 1}};
};

TEST_F(AtTheVote, MessagesOfAnOldEpochOrAttemptAreNotApplied) {
  for (const Stamp old : {Stamp{2, 0}, Stamp{1, 1}}) {
    post(4, 0, Answer{.stamp = old, .phase = Phase::pause});
    post(0, 2, Order{old, Resume()});
    post(0, 2, Order{old, Prepare()});
    post(0, 2, Outcome{.stamp = old, .fault = Fault()});
  }
  post(4, 0, AbortRequest{Attempt{1}});
  expect_no_effect();
}

TEST_F(AtTheVote, MessagesOfAnotherBuildAreNotApplied) {
  cluster.env.network.send(0, 2, seal(Order{kNow, Resume()}, build_id() + 1));
  expect_no_effect();
}

TEST_F(AtTheVote, ARankThatIsNoMemberHasNoSay) {
  for (const int stranger : {5, 40}) {
    post(stranger, 0, Answer{.stamp = kNow, .phase = Phase::pause});
    post(stranger, 0, Heartbeat{.stamp = kNow});
    post(stranger, 0, AbortRequest{Attempt{2}});
    post(stranger, 0, AbortRequest{Attempt{3}});
    post(stranger, 0, Leave{});
  }
  expect_no_effect();
  EXPECT_FALSE(cluster.attempt().fault);
}

TEST_F(AtTheVote, OnlyTheCoordinatorGivesOrdersAndNobodyVotesTwice) {
  post(1, 2, Order{kNow, Resume()});
  post(1, 2, Evict{});
  post(1, 2, Leave{});
  post(3, 0, Answer{.stamp = kNow, .phase = Phase::pause});
  post(4, 0, Answer{.stamp = kNow, .phase = Phase::hold});
  expect_no_effect();
}

}  // namespace
}  // namespace weightcast::commit::simulation
