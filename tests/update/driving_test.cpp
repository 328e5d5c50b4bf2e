// What a trainer needs to drive engines that act only on request. Ranks 0 and 1 are the trainer.
#include <gtest/gtest.h>

#include <stdexcept>
#include <thread>

#include "base/throws.hpp"
#include "support/eventually.hpp"
#include "support/footprint.hpp"
#include "update/peer.hpp"

namespace weightcast::test {
namespace {

using namespace std::chrono_literals;

bool is_trainer() { return rank() < 2; }

class Driving : public testing::Test {
 protected:
  Driving() {
    const LocalTensor tensor = local({"w", DType::float32, {64, 64}});
    if (is_trainer()) {
      peer.offer(tensor);
    } else {
      layout = peer.want_reversed(tensor);
    }
    peer.options.on_wait = [this] {
      if (gives_up) {
        throw EngineError(0, "the server said no");
      }
    };
  }

  std::atomic<bool> gives_up = false;
  std::shared_ptr<Reversed> layout;
  Peer peer;
};

TEST_F(Driving, TheTrainersRanksShareAFailureWithoutTheEngines) {
  peer.options.timeout = 1s;
  peer.connect();
  if (is_trainer()) {
    const auto work = [] {
      if (rank() == 1) {
        std::this_thread::sleep_for(1500ms);  // no deadline
        throw std::runtime_error("no route");
      }
    };
    EXPECT_THAT([&] { peer.broadcaster->together(work); }, throws<HookError>("rank 1", "no route"));
    int runs = 0;
    peer.broadcaster->together([&] { ++runs; });
    EXPECT_EQ(runs, 1);
    EXPECT_EQ(peer.broadcaster->ticket(), 2);
  }
  peer.update(1);
  EXPECT_TRUE(peer.holds(1));
}

TEST_F(Driving, AnEngineThatWasNotAskedPassesOverTheUpdateThatItMissed) {
  peer.connect();
  gives_up = rank() == 0;
  if (rank() != 2) {
    EXPECT_THAT([&] { peer.update(1); }, throws<EngineError>("the server said no"));
  }
  gives_up = false;
  barrier();
  if (is_trainer()) {
    peer.update(2);
  } else {
    EXPECT_EQ(peer.broadcaster->receive({}, 1).value().version, 2);
  }
  EXPECT_TRUE(peer.holds(2));
}

TEST_F(Driving, AnEngineThatIsNotReadyRefusesUpdatesAndChecksWithNothingTouched) {
  bool is_ready = true;
  if (rank() == 3) {
    peer.rollout->target_ready = [&] {
      if (!is_ready) {
        throw std::runtime_error("it was rebound");
      }
    };
  }
  peer.connect();
  peer.update(1);
  is_ready = false;
  EXPECT_THAT([&] { peer.check(); }, throws<HookError>("rank 3", "it was rebound"));
  EXPECT_THAT([&] { peer.update(2); }, throws<HookError>("rank 3", "it was rebound"));
  EXPECT_TRUE(peer.holds(1));
  EXPECT_TRUE(is_trainer() || peer.broadcaster->gate().version() == 1);
}

TEST_F(Driving, AnEngineThatOnlyPollsGetsTheUpdateThatIsWaiting) {
  peer.connect();
  if (is_trainer()) {
    peer.update(1);
    return;
  }
  std::stop_source at_once;
  at_once.request_stop();
  int polls = 0;
  do {
    std::this_thread::sleep_for(200ms);
    ++polls;
  } while (!peer.broadcaster->receive(at_once.get_token()));
  EXPECT_LT(polls, 10);
  EXPECT_TRUE(peer.holds(1));
}

TEST_F(Driving, AnyRankCanGiveUpInMidTransfer) {
  peer.connect();
  for (int quitter = 0; quitter < 3; ++quitter) {
    if (rank() == 3) {
      layout->before_post_process = [] { std::this_thread::sleep_for(700ms); };
    }
    barrier();
    gives_up = rank() == quitter;
    EXPECT_THAT([&] { peer.update(1); }, throws<EngineError>("the server said no"));
    gives_up = false;
    EXPECT_TRUE(is_trainer() || !peer.broadcaster->gate().try_enter());
  }
  peer.update(2);
  EXPECT_TRUE(peer.holds(2));
}

TEST_F(Driving, OrWhileItWaitsForAnUpdate) {
  peer.connect();
  if (!is_trainer()) {
    gives_up = true;
    EXPECT_THAT([&] { peer.broadcaster->receive(); }, throws<EngineError>("the server said no"));
    gives_up = false;
  }
  barrier();
  peer.update(1);
  EXPECT_TRUE(peer.holds(1));
}

TEST_F(Driving, OrWhileItWaitsForALateRankToJoin) {
  for (const int quitter : {0, 1}) {
    barrier();
    gives_up = rank() == quitter;
    if (rank() == 3) {
      peer.rollout->get_parameters = [](const auto& /*offered*/) {
        std::this_thread::sleep_for(600ms);
        return std::vector<Parameter>();
      };
    }
    EXPECT_THAT([&] { peer.connect(); }, throws<EngineError>("the server said no"));
  }
}

TEST_F(Driving, ReleasingFreesTheWireAndTheNextUpdateMakesItAgain) {
  peer.connect();
  Footprint first;
  for (Version version = 0; version < 12; ++version) {
    peer.update(version);
    EXPECT_TRUE(peer.holds(version));
    if (version % 3 != 1 || rank() == 2) {  // all ranks, or one alone
      peer.broadcaster->release();
      peer.broadcaster->release();
    }
    if (version == 2) {
      first = Footprint::now();
    }
  }
  EXPECT_TRUE(eventually([&] {
    const Footprint last = Footprint::now();
    return last.descriptors <= first.descriptors && last.threads <= first.threads;
  }));
}

TEST_F(Driving, ALayoutCannotReleaseTheWireThatFeedsIt) {
  peer.connect();
  if (rank() == 2) {
    layout->before_post_process = [this] { peer.broadcaster->release(); };
  }
  EXPECT_THAT([&] { peer.update(1); }, throws<HookError>("release() cannot be called"));
}

}  // namespace
}  // namespace weightcast::test
