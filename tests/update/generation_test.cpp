// Updates while engines generate. Rank 0 is the trainer.
#include <gtest/gtest.h>
#include <mpi.h>

#include <atomic>
#include <future>
#include <limits>
#include <set>
#include <thread>
#include <tuple>

#include "base/backoff.hpp"
#include "base/throws.hpp"
#include "support/eventually.hpp"
#include "support/gpu.hpp"
#include "support/no_more_threads.hpp"
#include "update/peer.hpp"
#include "weightcast/mpi.hpp"

namespace weightcast::test {
namespace {

using namespace std::chrono_literals;

const TensorSpec kFirst{"first", DType::float32, {16, 64}};
const TensorSpec kSecond{"second", DType::bfloat16, {32, 64}};

/// All ranks are on one machine, so they share this clock.
double now() { return Seconds(Clock::now().time_since_epoch()).count(); }

double highest(double own) {
  barrier();
  MPI_Allreduce(MPI_IN_PLACE, &own, 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
  return own;
}

class Generation : public testing::Test {
 protected:
  Generation() {
    peer.options.bucket_bytes = 1024;
    if (rank() == 0) {
      peer.offer(local(kFirst), {}, true);
      peer.offer(local(kSecond));
    } else {
      peer.want(local(kFirst), {}, true);
      layout = peer.want_reversed(local(kSecond));
    }
  }

  Gate gate() const { return peer.broadcaster->gate(); }

  /// Runs steps until stopped, and checks that each sees all of one version.
  std::jthread generate() {
    return std::jthread([this](const std::stop_token& stop) {
      while (!stop.stop_requested()) {
        if (const auto step = gate().try_enter(5ms)) {
          EXPECT_TRUE(peer.holds(step->version()));
          std::this_thread::sleep_for(200us);
          EXPECT_TRUE(peer.holds(step->version()));
          last_seen = step->version();
          ++steps;
        }
      }
    });
  }

  void await_step_of(Version version) {
    EXPECT_TRUE(eventually([&] { return last_seen == version; })) << last_seen;
  }

  Peer peer;
  std::shared_ptr<Reversed> layout = std::make_shared<Reversed>();
  std::atomic<Version> last_seen = -1;
  std::atomic<int> steps = 0;
};

TEST_F(Generation, NoStepSeesTwoVersions) {
  peer.connect();
  if (rank() == 0) {
    for (Version version = 1; version <= 30; ++version) {
      peer.update(version);
      std::this_thread::sleep_for(2ms);
    }
    peer.broadcaster.reset();
    return;
  }
  int updates = 0;
  std::jthread service = peer.broadcaster->serve({.on_update = [&](auto&) { ++updates; }});
  const std::array threads{generate(), generate(), generate()};
  service.join();
  await_step_of(30);
  EXPECT_EQ(updates, 30);
}

TEST_F(Generation, AServiceOutlivesWhateverItsObserverThrows) {
  peer.connect();
  if (rank() == 0) {
    peer.update(1);
    peer.update(2);
    peer.broadcaster.reset();
    return;
  }
  peer.broadcaster->serve({.on_update = [](const Report& report) { throw report.version; }}).join();
  EXPECT_TRUE(peer.serves(2));
}

// Only NCCL may need new threads for an update.
TEST_F(Generation, AServiceOutlivesATimeWhenNoThreadCanStart) {
  peer.connect();
  if (rank() == 0) {
    peer.update(1);
    try {
      peer.update(2);
    } catch (const RankError& error) {
      EXPECT_EQ(peer.options.transport, Transport::nccl) << error.what();
    }
    peer.update(3);
    peer.broadcaster.reset();
    return;
  }
  std::optional<NoMoreThreads> thread_limit;
  const auto on_update = [&](const Report& report) {
    thread_limit.reset();
    if (report.version == 1) {
      thread_limit.emplace();
    }
  };
  peer.broadcaster->serve({on_update, [&](const Error& /*error*/) { thread_limit.reset(); }})
      .join();
  EXPECT_TRUE(peer.serves(3));
}

TEST_F(Generation, NoRankResumesBeforeTheSlowestHasPostProcessed) {
  double post_processed = 0;
  double resumed = 0;
  layout->before_post_process = [&] {
    std::this_thread::sleep_for(is_last() ? 300ms : 0ms);
    post_processed = now();
  };
  if (peer.rollout) {
    peer.rollout->resume = [&](Version) { resumed = now(); };
  }
  peer.connect();
  std::future<double> entered;
  if (peer.rollout) {
    entered = std::async(std::launch::async, [&] { return std::ignore = gate().enter(), now(); });
  }
  const Report report = peer.update(1);
  const double slowest = highest(post_processed);
  EXPECT_GE(report.seconds, report.pause_seconds);
  EXPECT_GE(report.pause_seconds, 0.3);
  if (peer.rollout) {
    EXPECT_GT(resumed, slowest);
    EXPECT_GT(entered.get(), slowest);
  }
}

TEST_F(Generation, AFailedPostProcessStopsEverybodyUntilTheNextFullUpdate) {
  bool broken = false;
  layout->before_post_process = [&] {
    if (broken && rank() == 1) {  // the first relay, on which the others depend
      throw std::runtime_error("out of scratch");
    }
  };
  std::string calls;
  if (peer.rollout) {
    peer.rollout->pause = [&] { calls += "pause "; };
    peer.rollout->resume = [&](Version version) {
      calls += "resume" + std::to_string(version) + " ";
    };
  }
  peer.connect();
  const std::jthread thread = peer.rollout ? generate() : std::jthread();
  peer.update(1);

  broken = true;
  EXPECT_THAT([&] { peer.update(2); }, testing::AllOf(throws<HookError>(
                                           "rank 1", "post-processing second", "out of scratch")));
  broken = false;
  const int steps_at_failure = steps;
  EXPECT_THAT([&] { peer.update(3, {{"first"}}); }, throws<PlanError>("second", "full update"));
  if (peer.rollout) {
    EXPECT_FALSE(gate().try_enter(50ms));
    const Seconds nan(std::numeric_limits<double>::quiet_NaN());
    EXPECT_THAT([&] { std::ignore = gate().try_enter(nan); }, throws<UsageError>("NaN"));
    EXPECT_EQ(gate().version(), std::nullopt);
    EXPECT_EQ(steps, steps_at_failure);
  }

  peer.update(4);
  if (peer.rollout) {
    await_step_of(4);
    EXPECT_EQ(calls, "pause resume1 pause resume4 ");
  }
}

TEST_F(Generation, TheRanksOfAnEnginePauseAtTheSameStep) {
  MPI_Comm engine = MPI_COMM_NULL;
  MPI_Comm_split(MPI_COMM_WORLD, rank() == 0 ? 0 : 1, rank(), &engine);
  if (peer.rollout) {
    peer.rollout->engine = 0;
  }
  peer.connect();
  if (rank() == 0) {
    for (Version version = 1; version <= 15; ++version) {
      peer.update(version);
      std::this_thread::sleep_for(3ms);
    }
  } else {
    const std::jthread service = peer.broadcaster->serve();
    for (Version version = 0; version < 15;) {
      std::this_thread::sleep_for(is_last() ? 2ms : 0ms);  // the others wait for it inside the gate
      const Gate::Step step = gate().enter();
      std::array<Version, 2> range{step.version(), -step.version()};
      MPI_Allreduce(MPI_IN_PLACE, range.data(), 2, MPI_INT64_T, MPI_MAX, engine);
      EXPECT_EQ(range[0], -range[1]);
      version = range[0];
    }
  }
  MPI_Comm_free(&engine);
}

TEST_F(Generation, AnUpdateWaitsForTheRunningStepButNotForItsRequest) {
  peer.connect();
  peer.update(1);
  if (rank() == 0) {
    barrier();
    peer.update(2);
    return;
  }
  const std::jthread service = peer.broadcaster->serve();
  {
    const Gate::Step step = gate().enter();
    barrier();
    std::this_thread::sleep_for(200ms);
    EXPECT_TRUE(peer.holds(1));
  }
  const std::jthread rest_of_request = generate();
  await_step_of(2);
}

TEST_F(Generation, AnUpdateWaitsForWorkThatAStepLeftOnItsStream) {
  peer.connect();
  peer.update(1);
  const at::Tensor seen = to_device(poisoned(kFirst.shape, kFirst.dtype));
  std::atomic<bool> read = false;
  if (peer.rollout) {
    on_new_stream([&] {
      const Gate::Step step = gate().enter();
      enqueue(200ms, [] {});
      seen.copy_(peer.memory(0));
      enqueue(0ms, [&] { read = true; });
    });
  }
  peer.update(2);
  if (peer.rollout) {
    EXPECT_TRUE(read);
    EXPECT_TRUE(same_bytes(to_host(seen), cold_load(local(kFirst), 1)));
  }
}

TEST_F(Generation, StaleCachesAreDroppedBeforeAnybodyResumes) {
  std::set<std::string> prefix_cache;
  bool broken = false;
  if (peer.rollout) {
    peer.rollout->invalidate_caches = [&] {
      if (broken && is_last()) {
        throw std::runtime_error("cache is busy");
      }
      prefix_cache.clear();
    };
    peer.rollout->resume = [&](Version) { EXPECT_FALSE(prefix_cache.contains("prompt")); };
  }
  peer.connect();
  peer.update(1);
  prefix_cache.insert("prompt");
  peer.update(2);

  broken = true;
  EXPECT_THAT([&] { peer.update(3); }, throws<HookError>("invalidate_caches", "cache is busy"));
  EXPECT_TRUE(rank() == 0 || !gate().try_enter());
}

TEST_F(Generation, AFailureBeforeTheTransferLeavesTheOldVersionServing) {
  std::string failing;
  const auto hook = [&](const std::string& name, bool here) {
    if (here && failing == name) {
      throw std::runtime_error("no luck");
    }
  };
  int paused = 0;
  if (rank() == 0) {
    peer.trainer->source_ready = [&](Version) { hook("source_ready", true); };
  } else {
    peer.rollout->pause = [&] { hook("pause", is_last()), ++paused; };
    peer.rollout->resume = [&](Version) { --paused; };
  }
  peer.connect();
  peer.update(1);
  for (const char* name : {"source_ready", "pause"}) {
    failing = name;
    EXPECT_THAT([&] { peer.update(2); }, throws<HookError>(name, "no luck"));
    EXPECT_TRUE(peer.holds(1));
    EXPECT_EQ(paused, 0);
    EXPECT_TRUE(rank() == 0 || gate().try_enter().value().version() == 1);
  }
}

TEST_F(Generation, AFailedResumeHookIsReportedThoughTheVersionStands) {
  if (is_last()) {
    peer.rollout->resume = [](Version) { throw std::runtime_error("scheduler is gone"); };
  }
  peer.connect();
  EXPECT_THAT([&] { peer.update(1); }, throws<HookError>("resume hook", "scheduler is gone"));
  EXPECT_TRUE(rank() == 0 || gate().version() == 1);
}

TEST_F(Generation, TheGateIsClosedUntilThereAreWeightsAndSendsWaitersAwayAtTheEnd) {
  if (is_last()) {
    peer.rollout->initial_version = 5;
  }
  peer.connect();
  if (rank() == 0) {
    peer.broadcaster.reset();
    return;
  }
  EXPECT_EQ(gate().try_enter().has_value(), is_last());
  const std::jthread service = peer.broadcaster->serve();
  if (is_last()) {
    EXPECT_EQ(gate().enter().version(), 5);
  } else {
    EXPECT_THROW(std::ignore = gate().enter(), ClosedError);
  }
}

TEST_F(Generation, CallsThatDoNotSuitTheRankAreRefused) {
  const World world = tapped_world(peer.tap);
  Broadcaster own = rank() == 0 ? Broadcaster(world, *peer.trainer, peer.options)
                                : Broadcaster(world, *peer.rollout, peer.options);
  EXPECT_THAT([&] { Broadcaster(world, Trainer{}); }, throws<UsageError>("second World"));
  if (rank() == 0) {
    EXPECT_THROW(own.receive(), UsageError);
    EXPECT_THROW(std::ignore = own.gate(), UsageError);
  } else {
    EXPECT_THROW(own.update(1), UsageError);
    const std::jthread service = own.serve();
    EXPECT_THAT([&] { own.receive(); }, throws<UsageError>("already in"));
  }
  barrier();
  peer.write_sources(1);
  EXPECT_EQ(rank() == 0 ? own.update(1).version : own.receive().value().version, 1);
  EXPECT_EQ(own.transport(), peer.options.transport);
}

}  // namespace
}  // namespace weightcast::test
