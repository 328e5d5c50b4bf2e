// Ranks that are late, stuck or gone. Rank 0 is the trainer.
#include <gtest/gtest.h>

#include "base/text.hpp"
#include "base/throws.hpp"
#include "update/peer.hpp"

namespace weightcast::test {
namespace {

using namespace std::chrono_literals;

constexpr auto kTimeout = 2s;

class Deadline : public testing::Test {
 protected:
  Deadline() {
    peer.options.bucket_bytes = 64 << 10;
    peer.options.ring_slots = 2;
    peer.options.timeout = kTimeout;
    for (int index = 0; index < 8; ++index) {
      const LocalTensor tensor = local({text("w", index), DType::float32, {2, 16 << 10}});
      if (rank() == 0) {
        peer.offer(tensor);
      } else {
        layouts.push_back(peer.want_reversed(tensor));
      }
    }
  }

  void expect_healing() {
    barrier();
    peer.update(9);
    EXPECT_TRUE(peer.holds(9));
    EXPECT_TRUE(rank() == 0 || peer.broadcaster->gate().version() == 9);
  }

  Peer peer;
  std::vector<std::shared_ptr<Reversed>> layouts;
};

TEST_F(Deadline, ARankThatNeverJoinsIsNamed) {
  peer.options.join_timeout = 1s;
  barrier();
  if (rank() == 1) {
    // It keeps count with the others, and says nothing.
    const World world = tapped_world(peer.tap);
    const auto channel = fresh_channel();
    barrier();
  } else {
    EXPECT_THAT([&] { peer.connect(); }, throws<LostRankError>("rank 1 did not join"));
    barrier();
  }
}

TEST_F(Deadline, ALateRankIsNamedAndTheOthersKeepServing) {
  peer.connect();
  peer.update(1);
  if (rank() == 1) {
    barrier();
  }
  EXPECT_THAT([&] { peer.update(2); },
              throws<LostRankError>("rank 1 on host did not answer while preparing"));
  if (rank() != 1) {
    barrier();
  }
  EXPECT_TRUE(peer.holds(1));
  EXPECT_TRUE(rank() == 0 || peer.broadcaster->gate().try_enter());
  expect_healing();
}

TEST_F(Deadline, AStepThatNeverEndsIsNamed) {
  peer.connect();
  peer.update(1);
  {
    const auto step = rank() == 1 ? peer.broadcaster->gate().try_enter() : std::nullopt;
    EXPECT_THAT([&] { peer.update(2); },
                throws<LostRankError>("rank 1 on host made no progress while pausing"));
  }
  EXPECT_TRUE(rank() == 0 || peer.broadcaster->gate().try_enter());
  expect_healing();
}

TEST_F(Deadline, AStuckRelayIsNamedAndTheNextUpdateReconnects) {
  bool stuck = true;
  if (rank() == 1) {
    layouts.front()->before_post_process = [&] {
      if (std::exchange(stuck, false)) {
        barrier();  // until everybody else has given up
      }
    };
  }
  peer.connect();
  EXPECT_THAT([&] { peer.update(1); },
              throws<LostRankError>("rank 1 on host made no progress while transferring"));
  if (rank() != 1) {
    barrier();
  }
  EXPECT_TRUE(rank() == 0 || !peer.broadcaster->gate().try_enter());
  expect_healing();
}

TEST_F(Deadline, ARankThatMissesTheDecisionStaysClosedAndSaysSo) {
  peer.connect();
  bool deaf = false;
  if (rank() == 1) {
    peer.tap->loses = [&](const Bytes& bytes) {
      return deaf = deaf || orders(bytes, commit::Phase::resume);
    };
    EXPECT_THROW(peer.update(1), InDoubtError);
    peer.tap->loses = nullptr;
  } else {
    EXPECT_THROW(peer.update(1), LostRankError);
  }
  EXPECT_TRUE(rank() == 0 || peer.broadcaster->gate().try_enter().has_value() == (rank() != 1));
  expect_healing();
}

TEST_F(Deadline, ARankThatHasLeftIsNamed) {
  peer.connect();
  if (rank() == 1) {
    peer.broadcaster.reset();
  }
  barrier();
  if (rank() != 1) {
    EXPECT_THAT([&] { peer.update(1); }, throws<LostRankError>("rank 1 on host has left"));
  }
}

}  // namespace
}  // namespace weightcast::test
