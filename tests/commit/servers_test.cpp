// The servers' phases. Ranks 0 and 1 are the trainer, 2 and 3 the workers of server 0, and 4 the
// worker of server 1.
#include "commit/examples.hpp"

namespace weightcast::commit::simulation {
namespace {

using testing::Each;
using testing::ElementsAre;
using testing::HasSubstr;
using Step = Server::Step;

std::vector<bool> running(const Cluster& cluster) {
  return {cluster.servers.all.at(0).is_running, cluster.servers.all.at(1).is_running};
}

TEST(Servers, AllResumeAfterAFailureThatWroteNothing) {
  for (const Step step : {Step::inspect, Step::pause, Step::receive}) {
    for (const bool hangs : {false, true}) {
      Cluster cluster({.servers = 2});
      cluster.servers.all[1].fails_at = step;
      cluster.servers.all[1].hangs = hangs;
      EXPECT_TRUE(cluster.attempt().fault);
      EXPECT_THAT(running(cluster), Each(true));
      EXPECT_FALSE(cluster.attempt().fault);
    }
  }
}

TEST(Servers, TornOnesStayPausedUntilAnUpdateSucceeds) {
  Cluster cluster({.servers = 2});
  when(cluster[4], Phase::transfer, &Rank::fail);
  EXPECT_EQ(kind_of(cluster.attempt()), Fault::Kind::engine);
  EXPECT_EQ(error_of(cluster[1]), "server 1: a hook threw on rank 4");
  cluster.attempt({.kind = CallKind::resume_servers});
  EXPECT_THAT(error_of(cluster[1]), HasSubstr("update again before resuming"));
  EXPECT_THAT(running(cluster), Each(false));
  cluster.attempt();
  EXPECT_THAT(running(cluster), Each(true));
}

TEST(Servers, AnUpdateMayLeaveThemPausedForALaterCall) {
  Cluster cluster({.servers = 2});
  cluster.attempt({.kind = CallKind::resume_servers});
  EXPECT_THAT(error_of(cluster[0]), HasSubstr("what the engines hold is unknown"));
  EXPECT_FALSE(cluster.attempt({.resumes_servers = false}).fault);
  EXPECT_THAT(running(cluster), Each(false));
  EXPECT_FALSE(cluster.attempt({.kind = CallKind::resume_servers}).fault);
  EXPECT_THAT(running(cluster), Each(true));
}

TEST(Servers, OneThatFailsAnyStepIsDroppedIfEnoughAreLeft) {
  for (const Step step : {Step::inspect, Step::pause, Step::receive, Step::finish, Step::resume}) {
    Cluster cluster({.servers = 2, .min_engines = 1});
    cluster.servers.all[0].fails_at = step;
    EXPECT_EQ(cluster.attempt().stats.dropped.size(), 1);
    EXPECT_THAT(served(cluster), ElementsAre(kClosed, kClosed, 1));
    EXPECT_TRUE(running(cluster)[1]);
  }
}

TEST(Servers, StagedOnesRunThroughTheTransferAndAfterItsFailure) {
  Cluster cluster({.servers = 2, .mode = Mode::staged});
  when(cluster[4], Phase::transfer, &Rank::fail);
  EXPECT_EQ(kind_of(cluster.attempt()), Fault::Kind::engine);
  EXPECT_THAT(cluster.servers.all, Each(testing::Field(&Server::was_paused, false)));

  when(cluster[4], Phase::pause, &Rank::fail);
  EXPECT_EQ(kind_of(cluster.attempt()), Fault::Kind::engine);
  EXPECT_THAT(running(cluster), Each(true));
  EXPECT_THAT(served(cluster), Each(0));
  EXPECT_FALSE(cluster.attempt().fault);
}

TEST(Servers, LosingOneAfterAStagedTransferSendsNothingAgain) {
  for (const Step step : {Step::pause, Step::receive}) {
    Cluster cluster({.servers = 2, .mode = Mode::staged, .min_engines = 1});
    cluster.servers.all[0].fails_at = step;
    EXPECT_EQ(cluster.attempt().stats.dropped.size(), 1);
    EXPECT_EQ(cluster[4].serves(), 1);
    EXPECT_EQ(std::ranges::count(cluster[1].orders, Phase::transfer, &Order::phase), 1);
  }
}

TEST(Servers, OneWhoseWorkerWithdrawsIsDroppedButNotOneThatFailsToLoad) {
  for (const Phase phase : {Phase::prepare_workers, Phase::transfer, Phase::pause}) {
    Cluster cluster({.servers = 2, .mode = Mode::staged, .min_engines = 1});
    cluster[4].on_order = [&](const Order& order, Answer& answer) {
      if (order.phase() == phase) {
        answer.fault = {Fault::Kind::engine, 4, "it is asleep"};
      }
    };
    EXPECT_EQ(cluster.attempt().fault.has_value(), phase == Phase::transfer);
  }
  Cluster cluster({.servers = 2, .mode = Mode::staged, .min_engines = 1});
  when(cluster[4], Phase::transfer, [&](Rank& it) {
    it.participant.abort({Fault::Kind::engine, 4, "it shuts down"}, cluster.env.now);
  });
  EXPECT_EQ(cluster.attempt().stats.dropped.at(0).reason, "it shuts down");
}

TEST(Servers, ARestartedOneCatchesUpAndResumesAlone) {
  for (const Mode mode : {Mode::in_place, Mode::staged}) {
    for (const bool resumes : {false, true}) {
      Cluster cluster({.servers = 2, .mode = mode});
      cluster.attempt({.resumes_servers = resumes});
      cluster[4].crash(/*is_reported=*/true);
      const int newcomer = cluster.join(1, 1);
      cluster[2].orders.clear();
      const Outcome outcome = cluster.attempt({.is_catch_up = true});
      EXPECT_THAT(outcome.stats.joined, ElementsAre(1));
      EXPECT_EQ(outcome.stats.engines, 2);
      EXPECT_EQ(cluster[newcomer].serves(), 1);
      EXPECT_THAT(running(cluster), ElementsAre(resumes, true));
      EXPECT_TRUE(outcome.stats.dropped.empty());
      EXPECT_TRUE(cluster[2].orders.empty());
      EXPECT_FALSE(cluster.attempt().fault);
    }
  }
}

TEST(Servers, ACatchUpDropsANewcomerThatFailsAndCostsNoEpochIfNobodyWaits) {
  Cluster cluster({.servers = 2, .min_engines = 1});
  const membership::Epoch epoch = cluster.attempt().stamp.epoch;
  EXPECT_FALSE(cluster.attempt({.is_catch_up = true}).fault);
  EXPECT_EQ(cluster.referee.view().epoch, epoch);

  when(cluster[cluster.join(1, 1)], Phase::transfer, &Rank::fail);
  const Outcome outcome = cluster.attempt({.is_catch_up = true});
  EXPECT_FALSE(outcome.fault);
  EXPECT_THAT(outcome.stats.dropped.back().reason, HasSubstr("a hook threw"));
  EXPECT_EQ(outcome.stats.engines, 1);
  EXPECT_THAT(running(cluster), ElementsAre(true, false));
}

TEST(Servers, NoNewcomerIsCaughtUpToATornVersionOrResumedWithoutOne) {
  Cluster cluster({.servers = 2});
  cluster.attempt({.resumes_servers = false});
  cluster.join(1, 1);
  when(cluster[1], Phase::prepare, &Rank::fail);
  EXPECT_TRUE(cluster.attempt().fault);
  EXPECT_FALSE(cluster.attempt({.kind = CallKind::resume_servers}).fault);
  EXPECT_THAT(running(cluster), ElementsAre(true, false));

  when(cluster[2], Phase::transfer, &Rank::fail);
  EXPECT_TRUE(cluster.attempt().fault);
  cluster.attempt({.is_catch_up = true});
  EXPECT_THAT(error_of(cluster[1]), HasSubstr("update again before catching any up"));
}

TEST(Servers, WorkersAreNotTakenForSilentWhileTheTrainerPreparesAgain) {
  Cluster cluster({.servers = 2, .min_engines = 1});
  when(cluster[3], Phase::transfer, [&](Rank& it) {
    it.crash(/*is_reported=*/true);
    when(cluster[1], Phase::prepare,
         [&](Rank& slow) { slow.work_slowly(cluster.env.now + (2 * kTimeout)); });
  });
  cluster.attempt();
  EXPECT_EQ(error_of(cluster[0]), "");
}

TEST(Servers, AllPrepareAgainInTheSameEpochIfAnyRankNeedsTheUntrainedTensors) {
  for (const int needy : {1, 4}) {
    Cluster cluster({.servers = 2});
    const membership::Epoch epoch = cluster.attempt().stamp.epoch;
    cluster[needy].on_order = [](const Order& order, Answer& answer) {
      if (const Prepare* prepare = order.prepare()) {
        std::get<Prepared>(answer.reply).needs_untrained = !prepare->sends_untrained;
      }
    };
    const Outcome outcome = cluster.attempt();
    EXPECT_FALSE(outcome.fault);
    EXPECT_EQ(outcome.stamp.epoch, epoch);
    EXPECT_THAT(running(cluster), Each(true));
    for (int rank = 0; rank < 5; ++rank) {
      const auto sends_them = [](const Order& order) {
        return order.prepare() != nullptr && order.prepare()->sends_untrained;
      };
      EXPECT_TRUE(std::ranges::any_of(cluster[rank].orders, sends_them)) << "rank " << rank;
    }
  }
}

TEST(Servers, ATrainerRankThatIsStuckWhilePreparingIsBlamed) {
  Cluster cluster({.servers = 2});
  when(cluster[1], Phase::prepare, [&](Rank& it) { it.stick(cluster.env.now + (3 * kTimeout)); });
  EXPECT_EQ(kind_of(cluster.attempt()), Fault::Kind::stalled);
}

TEST(Servers, NoneIsBlamedBeforeItHasBeenAskedToReceive) {
  Cluster cluster({.servers = 2, .min_engines = 1});
  when(cluster[0], Phase::prepare_workers,
       [&](Rank& it) { it.stick(cluster.env.now + (2 * kTimeout)); });
  cluster.attempt();
  EXPECT_THAT(error_of(cluster[1]), testing::StartsWith("rank 0 on host0"));
  EXPECT_EQ(cluster.referee.view().count_engines(), 2);
}

TEST(Servers, TheyResumeEvenIfTheCoordinatorsChannelFails) {
  Cluster cluster({.servers = 2});
  when(cluster[0], Phase::hold, &Rank::break_down);
  EXPECT_EQ(kind_of(cluster.attempt()), Fault::Kind::transport);
  EXPECT_THAT(running(cluster), Each(true));
  EXPECT_TRUE(cluster[0].participant.is_orphaned());
}

TEST(Servers, NoneIsDroppedBecauseTheCoordinatorWasFrozen) {
  for (std::uint64_t seed = 0; seed < 16; ++seed) {
    Cluster cluster(
        {.trainers = 1, .engines = {1, 1, 1}, .servers = 3, .min_engines = 1, .seed = seed});
    when(cluster[0], Phase::hold, [&](Rank& it) { it.freeze(cluster.env.now + (2 * kTimeout)); });
    cluster.attempt();
    EXPECT_EQ(cluster.referee.view().count_engines(), 3);
  }
}

}  // namespace
}  // namespace weightcast::commit::simulation
