// Engines that come and go, and trainers that restart, with threads as ranks.
#include <sys/wait.h>
#include <unistd.h>

#include <torch/csrc/distributed/c10d/FileStore.hpp>
#include <torch/csrc/distributed/c10d/HashStore.hpp>

#include "base/text.hpp"
#include "rendezvous/elastic_job.hpp"
#include "rendezvous/ranks.hpp"
#include "weightcast/broadcaster.hpp"

namespace weightcast::test {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;

auto is_engine(int number) { return testing::Field(&DroppedEngine::engine, number); }

class Elastic : public RunningJob, public testing::WithParamInterface<std::tuple<Mode, bool>> {
 protected:
  Elastic() { std::tie(options_.mode, options_.share_rings) = GetParam(); }
};

TEST_P(Elastic, LateEnginesServeNothingUntilTheNextFullUpdate) {
  start_job(2);
  const Engine loaded = arrive(
      {.number = 7, .size = 3, .adjust = [](Rollout& it, Options&) { it.initial_version = 0; }});
  const auto learn = [](Rollout& rollout, Options& /*options*/) {
    rollout.get_parameters = [parameters = std::exchange(rollout.parameters, {})](
                                 const std::vector<TensorSpec>& offered) {
      EXPECT_EQ(offered.size(), kNames.size());
      return parameters;
    };
  };
  const Engine learner = arrive({.number = 3, .adjust = learn});

  trainers_->call(&Broadcaster::check);
  EXPECT_THAT(trainers_->update_partly(2).joined, IsEmpty());
  EXPECT_TRUE(first_engine_->serves(2, 1));
  EXPECT_TRUE(loaded.is_closed() && learner.is_closed());

  const Report report = update(3);
  EXPECT_THAT(report.joined, ElementsAre(3, 7));
  EXPECT_EQ(report.engines, 3);
  EXPECT_TRUE(loaded.serves(3) && learner.serves(3));
  trainers_->call(&Broadcaster::check);
  EXPECT_THAT(trainers_->update_partly(4).joined, IsEmpty());
  EXPECT_TRUE(loaded.serves(4, 3) && learner.serves(4, 3));
  EXPECT_EQ(first_engine_->errors() + loaded.errors() + learner.errors(), "");
}

// https://github.com/radixark/miles/issues/1724
TEST_P(Elastic, ARestartedEngineNeverServesItsCheckpoint) {
  start_job();
  Engine old = arrive({.number = 1});
  update(5);
  const Engine restarted =
      arrive({.number = 1, .adjust = [](Rollout& it, Options&) { it.initial_version = 0; }});
  EXPECT_TRUE(restarted.is_closed());
  EXPECT_TRUE(first_engine_->serves(5));

  const Report report = update(6);
  EXPECT_THAT(report.joined, ElementsAre(1));
  EXPECT_THAT(report.dropped, ElementsAre(is_engine(1)));
  EXPECT_EQ(report.engines, 2);
  EXPECT_TRUE(restarted.serves(6));
  old.expect_closed();
  EXPECT_TRUE(old.ranks[0].part.holds(5));
  EXPECT_EQ(first_engine_->errors(), "");
}

TEST_P(Elastic, ANewcomerThatDoesNotFitIsRefusedAlone) {
  start_job();
  const auto other_options = [](Rollout&, Options& it) { it.bucket_bytes = 2048; };
  EXPECT_THAT([&] { arrive({.number = 1, .adjust = other_options}); },
              throws<PlanError>("bucket size of 2048"));
  // It has the running engine's number, and must not displace it.
  Engine other_model = arrive({.adjust = [](Rollout& it, Options&) { it.parameters.pop_back(); }});
  Engine failing = arrive({.number = 2, .adjust = [](Rollout& it, Options&) {
                             it.invalidate_caches = [] { throw std::runtime_error("no cache"); };
                           }});

  const Report report = update(2);
  EXPECT_EQ(report.engines, 1);
  EXPECT_THAT(report.joined, IsEmpty());
  other_model.expect_closed();
  EXPECT_THAT(other_model.errors(), HasSubstr("third"));
  failing.expect_closed();
  EXPECT_THAT(failing.errors(), HasSubstr("no cache"));
  update(3);
}

TEST_P(Elastic, ANewcomerThatNeverReceivesIsDropped) {
  options_.timeout = 2s;
  start_job();
  Engine idle = arrive({.number = 1, .serves = false});
  const Report report = update(2);
  EXPECT_THAT(report.dropped, ElementsAre(is_engine(1)));
  EXPECT_EQ(report.engines, 1);
  EXPECT_THROW(idle.ranks[0].broadcaster.receive(), DroppedError);
  idle.expect_closed();
}

TEST_P(Elastic, EnginesJoinAfterOthersHaveJoinedAndLeft) {
  start_job(2);
  Engine first = arrive({.number = 1, .size = 2});
  const Engine second = arrive({.number = 2});
  update(2);
  first.leave();
  first.expect_closed();
  EXPECT_THAT(update(3).dropped, ElementsAre(is_engine(1)));

  arrive({.number = 4}).leave();  // before it is admitted
  const Engine third = arrive({.number = 3, .size = 4});
  const Report report = update(4);
  EXPECT_THAT(report.joined, ElementsAre(3));
  EXPECT_EQ(report.engines, 3);
  EXPECT_TRUE(second.serves(4) && third.serves(4));

  first_engine_->leave();
  EXPECT_EQ(trainers_->update(5).engines, 2);
  EXPECT_TRUE(second.serves(5) && third.serves(5));
}

TEST_P(Elastic, ARestartedTrainerMayHaveAnotherSizeAndGoBack) {
  start_job();
  const Engine late = arrive({.number = 1});
  update(9);
  const Engine waiting = arrive({.number = 2});
  trainers_.reset();
  EXPECT_TRUE(first_engine_->serves(9) && late.serves(9));

  trainers_.emplace(store_, 3, 3, options_);
  EXPECT_THAT([&] { trainers_->update_partly(4); }, throws<Error>("full"));
  EXPECT_TRUE(first_engine_->serves(9) && late.serves(9) && waiting.is_closed());
  EXPECT_EQ(update(4).engines, 3);
  EXPECT_TRUE(late.serves(4) && waiting.serves(4));
}

TEST_P(Elastic, AnEngineThatRestartsWithTheTrainerNeverServesItsCheckpoint) {
  start_job();
  trainers_.reset();
  auto joining = std::async(std::launch::async, [&] {
    return arrive({.number = 1, .adjust = [](Rollout& it, Options&) { it.initial_version = 0; }});
  });
  trainers_.emplace(store_, 1, 2, options_);
  const Engine restarted = joining.get();
  EXPECT_TRUE(restarted.is_closed());
  update(2);
  EXPECT_TRUE(restarted.serves(2));
}

TEST_P(Elastic, AnEngineThatWakesUpNeverDisplacesItsReplacement) {
  start_job();
  for (const bool replacement_is_admitted : {false, true}) {
    const int number = replacement_is_admitted ? 2 : 1;
    Engine old = arrive({.number = number});
    update(2);
    old.ranks.front().service = {};
    trainers_.emplace(store_, 1, 1, options_);
    Engine fresh = arrive({.number = number});
    if (replacement_is_admitted) {
      update(3);
    }

    Broadcaster& woken = old.ranks.front().broadcaster;
    auto waking = std::async(std::launch::async, [&] { woken.receive(); });
    while (waking.wait_for(50ms) != std::future_status::ready) {
      if (replacement_is_admitted) {
        update(3);
      }
    }
    EXPECT_THROW(waking.get(), DroppedError);
    old.expect_closed();
    update(4);
    EXPECT_TRUE(fresh.serves(4));
    fresh.leave();
  }
}

TEST_P(Elastic, ReleaseIsSafeWhileAnEngineMeetsItsNextTrainer) {
  start_job();
  const std::jthread releasing([&](const std::stop_token& stop) {
    for (; !stop.stop_requested(); std::this_thread::sleep_for(1ms)) {
      first_engine_->ranks.front().broadcaster.release();
    }
  });
  for (Version version = 2; version < 5; ++version) {
    trainers_.emplace(store_, 1, 1, options_);
    update(version);
  }
}

TEST_P(Elastic, AnOlderTrainerThatIsStillAliveTakesNothingBack) {
  start_job();
  std::optional<Trainers> older = std::exchange(trainers_, Trainers(store_, 2, 1, options_));
  update(0);
  EXPECT_THAT([&] { older->update(8); }, throws<RankError>("another trainer"));
  older.reset();
  EXPECT_TRUE(first_engine_->serves(0));
  update(1);
}

TEST_P(Elastic, ATrainerThatLeavesEndsEveryService) {
  start_job(2);
  Engine waiting = arrive({.number = 1});
  trainers_->call(&Broadcaster::leave);
  waiting.expect_closed();
  for (Engine::Rank& rank : first_engine_->ranks) {
    rank.service.join();
  }
  EXPECT_TRUE(first_engine_->serves(1));
  EXPECT_EQ(first_engine_->errors(), "");
}

INSTANTIATE_TEST_SUITE_P(Modes, Elastic,
                         testing::Values(std::tuple(Mode::in_place, false),
                                         std::tuple(Mode::staged, true)),
                         [](const auto& way) {
                           return text(
                               std::get<0>(way.param) == Mode::staged ? "Staged" : "InPlace",
                               std::get<1>(way.param) ? "Shared" : "Private");
                         });

TEST_F(RunningJob, AFileStoreOrAHashStoreWillDo) {
  const std::string path = text(testing::TempDir(), "store", control::random_id());
  for (const Store& store : {Store(c10::make_intrusive<c10d::FileStore>(path, 1)),
                             Store(c10::make_intrusive<c10d::HashStore>())}) {
    first_engine_.reset();
    store_ = store;
    start_job(2);
    const Engine late = arrive({.number = 1});
    trainers_.emplace(store_, 1, 2, options_);
    update(2);
    EXPECT_TRUE(late.serves(2));
  }
}

TEST_F(RunningJob, TheProgramMayWaitInItsOwnClientOfTheStore) {
  const HostedStore hosted = host_store();
  store_ = connect_store("127.0.0.1", hosted.port);
  start_job();
  std::future<void> waiting = std::async(std::launch::async, [&] { store_->wait({"done"}, 60s); });
  EXPECT_EQ(waiting.wait_for(100ms), std::future_status::timeout);
  EXPECT_NO_THROW(trainers_.emplace(hosted.store, 1, 1, options_));
  hosted.store->set("done", std::string("yes"));
  waiting.get();
  update(2);
}

TEST_F(RunningJob, ManyWaitingEnginesAreAdmittedByOneUpdate) {
  options_.timeout = 3s;
  start_job(2);
  const std::vector engines = on_ranks(
      24, [&](int index) { return arrive({.number = 1 + index, .size = 1 + (index % 3)}); });
  const Report report = update(2);
  EXPECT_EQ(report.joined.size(), engines.size());
  EXPECT_THAT(report.dropped, IsEmpty());
}

// All ranks are in this process, so the total would grow faster if each rank's share grew.
TEST_F(RunningJob, EachFurtherEngineCostsTheSameNumberOfDescriptors) {
  constexpr int kStep = 8;
  start_job();
  std::vector<Engine> engines;
  std::vector<std::int64_t> totals;
  for (Version version = 2; version < 5; ++version) {
    for (int i = 0; i < kStep; ++i) {
      engines.push_back(arrive({.number = 1 + static_cast<int>(engines.size())}));
    }
    update(version);
    totals.push_back(Footprint::now().descriptors);
  }
  EXPECT_LE(totals[2] - totals[1], totals[1] - totals[0] + kStep);
}

TEST_F(RunningJob, AForkedChildThatEndsDisturbsNothing) {
  start_job();
  const pid_t child = fork();
  if (child == 0) {
    trainers_.reset();
    _exit(EXIT_SUCCESS);
  }
  int status = -1;
  waitpid(child, &status, 0);
  EXPECT_EQ(status, 0);
  const Engine late = arrive({.number = 1});
  EXPECT_EQ(update(2).engines, 2);
}

TEST_F(RunningJob, ChurnLeavesThreadsDescriptorsAndKeysFlat) {
  options_.mode = Mode::staged;
  options_.share_rings = true;
  start_job();
  Version version = 1;
  const auto cycle = [&] {
    Engine visitor = arrive({.number = 1});
    update(++version);
    EXPECT_TRUE(visitor.serves(version));
    visitor.leave();
    EXPECT_EQ(update(++version).engines, 1);
  };
  cycle();
  const Footprint before = Footprint::now();
  for (int step = 0; step < 30; ++step) {
    if (step % 10 == 0) {
      trainers_.reset();
      trainers_.emplace(store_, 1, 1, options_);
    }
    cycle();
  }
  EXPECT_TRUE(returns_to(before));
  EXPECT_THAT(store_->listKeys(), ElementsAre(kKey));
}

}  // namespace
}  // namespace weightcast::test
