// Engines that are dropped, leave and join. Unless a test says otherwise, ranks 0 and 1 are the
// trainer, 2 and 3 engine 0, and 4 engine 1.
#include "commit/examples.hpp"

namespace weightcast::commit::simulation {
namespace {

using testing::AllOf;
using testing::Each;
using testing::ElementsAre;
using testing::Field;
using testing::HasSubstr;
using testing::IsEmpty;

auto drop_of(int number, const std::vector<int>& ranks, const std::string& reason) {
  return AllOf(Field(&membership::Drop::engine_number, number),
               Field(&membership::Drop::ranks, ranks),
               Field(&membership::Drop::reason, HasSubstr(reason)));
}

TEST(Dropping, TheWholeEngineGoesAndTheOthersFinish) {
  for (const Mode mode : {Mode::in_place, Mode::staged}) {
    for (const Phase phase : phases_of(mode)) {
      if (phase == Phase::read) {
        continue;  // engines have no part in it
      }
      Cluster cluster({.mode = mode, .min_engines = 1, .streams = true});
      cluster[4].release();  // so that all ranks reconnect
      when(cluster[3], phase, [&](Rank& it) { it.freeze(cluster.env.now + (4 * kTimeout)); });
      const UpdateStats stats = cluster.attempt().stats;
      EXPECT_THAT(stats.dropped, ElementsAre(drop_of(0, {2, 3}, text("while ", doing(phase)))));
      EXPECT_EQ(stats.engines, 1);
      EXPECT_THAT(served(cluster), ElementsAre(kClosed, kClosed, 1));
      EXPECT_EQ(kind_of(cluster[2].outcomes.back()), Fault::Kind::dropped);
      EXPECT_EQ(kind_of(cluster[3].outcomes.back()), Fault::Kind::dropped) << "once it has thawed";

      const Outcome next = cluster.attempt();
      EXPECT_FALSE(next.fault);
      EXPECT_THAT(next.stats.dropped, IsEmpty());
    }
  }
}

TEST(Dropping, AfterTheCommitNobodyStartsOver) {
  Cluster cluster({.min_engines = 1});
  when(cluster[3], Phase::resume, die_unnoticed);
  EXPECT_FALSE(cluster.attempt().fault);
  EXPECT_EQ(std::ranges::count(cluster[4].orders, Phase::prepare, &Order::phase), 1);
}

TEST(Dropping, TooFewEnginesFailTheUpdateAndDropNobody) {
  for (const std::optional<int> min_engines : {std::optional(2), std::optional<int>()}) {
    Cluster cluster({.mode = Mode::staged, .min_engines = min_engines});
    when(cluster[3], Phase::transfer,
         [&](Rank& it) { it.freeze(cluster.env.now + (3 * kTimeout)); });
    cluster.attempt();
    EXPECT_THAT(errors(cluster), Each(HasSubstr("rank 3 on host3 did not answer")));
    EXPECT_THAT(served(cluster), Each(0));
    cluster.attempt();
    EXPECT_THAT(served(cluster), Each(2));
  }
}

TEST(Dropping, AnEstablishedEnginesOwnErrorFailsTheUpdate) {
  Cluster cluster({.min_engines = 1});
  when(cluster[4], Phase::transfer, &Rank::fail);
  EXPECT_EQ(kind_of(cluster.attempt()), Fault::Kind::hook);
  EXPECT_TRUE(cluster.referee.view().has(4));
}

TEST(Dropping, AnEngineOnTheTrainersRanksStays) {
  Cluster cluster({.colocated = true, .min_engines = 1});
  when(cluster[1], Phase::hold, die_unnoticed);
  EXPECT_EQ(kind_of(cluster.attempt()), Fault::Kind::lost);
  EXPECT_TRUE(cluster.referee.view().has(1));
}

/// Runs the test for one long outage, and for each length of outage near the timeout.
void for_each_outage(const std::function<void(Time::duration, std::uint64_t seed)>& scenario) {
  for (int ticks = -8; ticks <= 12; ++ticks) {
    for (std::uint64_t seed = 0; seed < 8; ++seed) {
      SCOPED_TRACE(text(ticks, " ticks beyond the timeout, seed ", seed));
      scenario(ticks == 12 ? 3 * kTimeout : kTimeout + (ticks * kTick), seed);
    }
  }
}

TEST(Dropping, ACoordinatorThatWasFrozenDropsNobodyForIt) {
  for_each_outage([](Time::duration outage, std::uint64_t seed) {
    Cluster cluster({.trainers = 1, .engines = {1, 1, 1}, .min_engines = 1, .seed = seed});
    cluster.join(3, 1);
    when(cluster[0], Phase::transfer, [&](Rank& it) { it.freeze(cluster.env.now + outage); });
    cluster.attempt();
    cluster.attempt();
    EXPECT_THAT(served(cluster), Each(2));
  });
}

TEST(Dropping, ACoordinatorThatWasCutOffDropsNobodyForIt) {
  for_each_outage([](Time::duration outage, std::uint64_t seed) {
    Cluster cluster({.trainers = 1, .engines = {1, 1, 1, 1}, .min_engines = 1, .seed = seed});
    when(cluster[0], Phase::transfer,
         [&](Rank&) { cluster.env.network.isolate(0, cluster.env.now + outage); });
    cluster.attempt();
    cluster.run_for(outage);
    cluster.attempt();
    EXPECT_THAT(served(cluster), Each(2));
  });
}

TEST(Dropping, AnEngineThatComesBackAtTheDeadlineDoesNotFailTheUpdate) {
  for_each_outage([](Time::duration outage, std::uint64_t seed) {
    Cluster cluster({.min_engines = 1, .seed = seed});
    when(cluster[4], Phase::transfer,
         [&](Rank&) { cluster.env.network.isolate(4, cluster.env.now + outage); });
    cluster.attempt();
    EXPECT_EQ(error_of(cluster[0]), "");
  });
}

TEST(Admitting, TheOtherTrainerRanksWaitForAsLongAsThatTakes) {
  const Cluster cluster({.trainers = 2});
  Participant coordinator({.timeout = kTimeout}, 0);
  Participant other({.timeout = kTimeout}, 1);
  Time now;
  const auto tick = [&] {
    coordinator.tick(now);
    for (const Outgoing& outgoing : coordinator.take_outbox()) {
      if (std::ranges::count(outgoing.to, 1) > 0) {
        other.hear(0, outgoing.message, now);
      }
    }
    other.tick(now);
  };
  coordinator.lead(cluster.referee.view(), now);
  coordinator.begin({.version = 1}, now);
  other.begin({.version = 1}, now);
  for (const Time end = now + (3 * kTimeout); now < end; now += kTick) {
    tick();
  }
  ASSERT_FALSE(other.has_instruction()) << "it must not have given up";
  coordinator.announce(now);
  tick();
  EXPECT_TRUE(std::holds_alternative<Order>(other.next_instruction().value()));
}

TEST(Dropping, AnEvictionIsNotPassedOver) {
  Cluster cluster;
  Participant& participant = cluster[4].participant;
  participant.hear(0, Evict{}, cluster.env.now);
  participant.listen(3, cluster.env.now);
  cluster.settle();
  EXPECT_EQ(cluster[4].serves(), std::nullopt);
}

TEST(Leaving, AnEngineMayLeaveWithoutMinEnginesUnlessItIsTheLast) {
  Cluster cluster;
  cluster[3].leave(/*on_purpose=*/true);
  cluster.settle();
  EXPECT_THAT(cluster.attempt().stats.dropped,
              ElementsAre(drop_of(0, {2, 3}, "rank 3 on host3 has left")));
  EXPECT_THAT(served(cluster), ElementsAre(kClosed, kClosed, 1));

  cluster[4].leave(/*on_purpose=*/true);
  cluster.settle();
  cluster.attempt();
  EXPECT_THAT(error_of(cluster[0]), HasSubstr("rank 4 on host4 has left"));
}

TEST(Leaving, ABroadcasterThatIsMerelyDestroyedIsMissed) {
  Cluster cluster;
  cluster[4].leave(/*on_purpose=*/false);
  cluster.settle();
  EXPECT_EQ(kind_of(cluster.attempt()), Fault::Kind::lost);
}

TEST(Leaving, EnginesWaitForAnotherTrainerUnlessThisOneEndedTheJob) {
  const auto waits_after = [](const std::function<void(Rank&)>& end) {
    Cluster cluster;
    end(cluster[0]);
    cluster.settle();
    EXPECT_THAT(served(cluster), Each(0));
    EXPECT_TRUE(cluster[4].participant.is_orphaned());
    return cluster[4].participant.may_get_new_trainer();
  };
  EXPECT_FALSE(waits_after([](Rank& it) { it.leave(/*on_purpose=*/true); }));
  EXPECT_TRUE(waits_after([](Rank& it) { it.leave(/*on_purpose=*/false); }));
  EXPECT_TRUE(waits_after([](Rank& it) { it.crash(/*is_reported=*/true); }));
}

TEST(Joining, AnEngineServesNothingUntilTheNextFullUpdate) {
  Cluster cluster;
  cluster.join(7, 2);
  cluster.attempt({.subset = {{"1"}}});
  cluster.attempt({.kind = CallKind::check});
  EXPECT_THAT(served(cluster), ElementsAre(1, 1, 1, kClosed, kClosed));
  const UpdateStats stats = cluster.attempt().stats;
  EXPECT_THAT(stats.joined, ElementsAre(7));
  EXPECT_EQ(stats.engines, 3);
  EXPECT_THAT(served(cluster), Each(3));
}

TEST(Joining, TheViewIsSentOnlyWhenItHasChanged) {
  Cluster cluster;
  const auto sends_view = [&] {
    cluster.attempt();
    return !last_task<Prepare>(cluster[4]).view.empty();
  };
  EXPECT_FALSE(sends_view());
  cluster.join(7, 1);
  EXPECT_TRUE(sends_view());
  EXPECT_FALSE(sends_view());
}

TEST(Joining, AnEngineReplacesTheOneWithItsNumber) {
  Cluster cluster;
  die_unnoticed(cluster[3]);
  cluster.join(0, 1);
  const UpdateStats stats = cluster.attempt().stats;
  EXPECT_LT(Seconds(stats.seconds), kTimeout);
  EXPECT_THAT(stats.dropped, ElementsAre(drop_of(0, {2, 3}, "rank 5 on host5 has joined")));
  EXPECT_THAT(stats.joined, ElementsAre(0));
  EXPECT_THAT(served(cluster), ElementsAre(kClosed, kClosed, 1, 1));
}

TEST(Joining, UntilItsFirstCommitAnyFaultOnlyDropsIt) {
  const std::vector<std::function<void(Rank&)>> faults{
      &Rank::fail, &Rank::damage_buckets, &Rank::break_connection, &Rank::abort, die_unnoticed};
  for (const auto& fault : faults) {
    Cluster cluster;
    when(cluster[cluster.join(7, 1)], Phase::transfer, fault);
    const UpdateStats stats = cluster.attempt().stats;
    EXPECT_THAT(stats.dropped, ElementsAre(drop_of(7, {5}, "")));
    EXPECT_THAT(stats.joined, IsEmpty());
    EXPECT_THAT(served(cluster), ElementsAre(1, 1, 1, kClosed));

    Rank& established = cluster[cluster.join(7, 1)];
    cluster.attempt();
    when(established, Phase::transfer, fault);
    EXPECT_TRUE(cluster.attempt().fault);
  }
}

}  // namespace
}  // namespace weightcast::commit::simulation
