// The model of an update's time, on plans that are small enough to work out on paper.
#include "plan/timing.hpp"

#include <gtest/gtest.h>

#include <cmath>
#include <numeric>

#include "plan/cluster.hpp"
#include "weightcast/error.hpp"

namespace weightcast::test {
namespace {

constexpr double kRound = 0.125;

/// Nodes have two GPUs. 100 bytes take 1 s through a NIC, and 0.25 s over NVLink.
class Timing : public testing::Test {
 protected:
  void send(int source, const std::vector<int>& receivers, plan::Index round,
            std::int64_t bytes = 100, plan::Route::Kind kind = plan::Route::Kind::relay) {
    const auto index = static_cast<plan::Index>(plan_.buckets.size());
    plan_.contents.push_back({0, 0, bytes, bytes});
    plan_.routes.push_back({kind, {source}, receivers});
    plan_.buckets.push_back({index, index, source, round});
    plan_.rounds = std::max(plan_.rounds, round + static_cast<plan::Index>(receivers.size()));
  }

  [[nodiscard]] plan::Timing predict(const std::vector<int>& nodes) const {
    std::vector<int> ranks(nodes.size());
    std::iota(ranks.begin(), ranks.end(), 0);
    plan::Roster roster(nodes, ranks);
    roster.add(plan::Side::trainer, {}, ranks);
    return predict_timing(roster, plan_, transport, network, 2);
  }

  Transport transport = Transport::nccl;
  Network network{2, 100, 400, Seconds(kRound)};

 private:
  plan::Plan plan_;
};

TEST_F(Timing, AChainTakesARoundForEachBucketAndEachFurtherHop) {
  for (plan::Index round = 0; round < 3; ++round) {
    send(0, {1, 2}, round);
  }
  EXPECT_EQ(predict({0, 1, 2}).seconds, 4 * (1 + kRound));
  // Rank 1's first three rounds wait for the NIC, and its last is on NVLink alone.
  EXPECT_EQ(predict({0, 1, 1}).seconds, (3 * (1 + kRound)) + 0.25 + kRound);
}

TEST_F(Timing, AHopWaitsForBothItsEndsAndForNobodyElse) {
  send(0, {1}, 0, 300);
  send(2, {3}, 0);
  send(2, {3}, 1);
  EXPECT_EQ(predict({0, 1, 2, 3}).seconds, 3 + kRound);
  send(3, {0}, 2);
  EXPECT_EQ(predict({0, 1, 2, 3}).seconds, 4 + (2 * kRound));
  send(3, {2}, 3);
  EXPECT_EQ(predict({0, 1, 2, 3}).seconds, 5 + (3 * kRound));
}

TEST_F(Timing, HopsThatShareANicEndTogether) {
  send(0, {2, 4}, 0);
  send(1, {3}, 0);
  EXPECT_EQ(predict({0, 0, 1, 1, 2}).seconds, 2 + (2 * kRound));
  network.nics = 1;
  EXPECT_EQ(predict({0, 0, 1, 1, 2}).seconds, 3 + (2 * kRound));
}

TEST_F(Timing, UnderPxnSendsToOneRailLeaveThroughOneNic) {
  const std::vector<int> nodes = nodes_of(6, 2);
  send(0, {2}, 0);
  send(1, {4}, 0);
  const plan::Timing timing = predict(nodes);
  EXPECT_EQ(timing.seconds, 2 + kRound);
  EXPECT_EQ(timing.nics[0][0].bytes_sent, 200);
  EXPECT_EQ(timing.nics[0][1].bytes_sent, 0);
  EXPECT_EQ(timing.nics[2][0].bytes_received, 100);

  network.nvlink_bytes_per_second = 25;  // which rank 1's bucket crosses to reach that NIC
  EXPECT_EQ(predict(nodes).seconds, 4 + kRound);
  transport = Transport::ucx;
  EXPECT_EQ(predict(nodes).seconds, 1 + kRound);
  transport = Transport::nccl;
  network.pxn = false;
  EXPECT_EQ(predict(nodes).seconds, 1 + kRound);
}

TEST_F(Timing, ANodeWithNoRankOnTheReceiversRailUsesTheSendersNic) {
  send(0, {2}, 0);
  const plan::Timing timing = predict({0, 1, 1});
  EXPECT_EQ(timing.nics[0][0].bytes_sent, 100);
  EXPECT_EQ(timing.nics[1][1].bytes_received, 100);
}

TEST_F(Timing, BroadcastsGoInTurnOverTheNicsThatEveryNodeUses) {
  send(0, {2}, 0, 100, plan::Route::Kind::broadcast);
  send(1, {2}, 0, 100, plan::Route::Kind::broadcast);
  send(0, {2}, 1, 200, plan::Route::Kind::broadcast);
  EXPECT_EQ(predict({0, 0, 1, 1}).seconds, 2 + (2 * kRound));
  EXPECT_EQ(predict({0, 0, 1, 1}).nics[1][1].bytes_received, 200);
  EXPECT_EQ(predict({0, 0, 1}).seconds, 4 + (2 * kRound));
  transport = Transport::mpi;
  EXPECT_EQ(predict({0, 0, 1, 1}).seconds, 4 + (2 * kRound));
}

TEST_F(Timing, ANetworkThatCannotExistIsRefused) {
  EXPECT_NO_THROW(plan::check_network({.nics = 2, .round_cost = Seconds(0)}, 2));
  for (const Network& bad :
       {Network{.nics = 0}, Network{.nics = 3}, Network{.nic_bytes_per_second = 0},
        Network{.nvlink_bytes_per_second = NAN}, Network{.round_cost = Seconds(-1)}}) {
    EXPECT_THROW(plan::check_network(bad, 2), UsageError);
  }
}

}  // namespace
}  // namespace weightcast::test
