// What plans cost.
#include "plan/traffic.hpp"

#include <gtest/gtest.h>

#include "base/text.hpp"
#include "plan/cluster.hpp"

namespace weightcast::test {
namespace {

using plan::Manifest;
using plan::Roster;
using plan::Side;
using testing::Each;
using testing::ElementsAre;

const TensorSpec kMatrix{"w", DType::uint8, {64, 1024}};
const std::int64_t kBytes = kMatrix.bytes();

/// Each list of ranks holds, or wants, its share of the rows.
Forecast traffic(const std::vector<int>& nodes, const std::vector<std::vector<int>>& trainers,
                 const std::vector<std::vector<int>>& rollouts,
                 Schedule schedule = Schedule::relay) {
  Roster roster(nodes, std::vector<int>(nodes.size()));
  const auto add = [&](Side side, const std::vector<std::vector<int>>& groups) {
    for (int part = 0; part < std::ssize(groups); ++part) {
      Manifest manifest;
      want(manifest, {{kMatrix, rows(kMatrix, part, std::ssize(groups))}});
      roster.add(side, manifest, groups[part]);
    }
  };
  add(Side::trainer, trainers);
  add(Side::rollout, rollouts);
  const Options options{.schedule = schedule, .bucket_bytes = 1024};
  return count_traffic(roster, make_plan(roster, options), options.ring_slots);
}

std::vector<std::int64_t> sent(const auto& rows) {
  std::vector<std::int64_t> bytes;
  std::ranges::transform(rows, std::back_inserter(bytes), [](auto& it) { return it.bytes_sent; });
  return bytes;
}

std::vector<std::int64_t> received(const auto& rows) {
  std::vector<std::int64_t> bytes;
  std::ranges::transform(rows, std::back_inserter(bytes),
                         [](auto& it) { return it.bytes_received; });
  return bytes;
}

TEST(Traffic, EachShardLeavesItsTrainerOnceHoweverManyEnginesWantIt) {
  const std::int64_t half = kBytes / 2;
  for (const int ranks_per_node : {1, 3, 8}) {
    const Forecast costs = traffic(nodes_of(8, ranks_per_node), {{0}, {1}}, {{2, 4, 6}, {3, 5, 7}});
    EXPECT_THAT(sent(costs.ranks), ElementsAre(half, half, half, half, half, half, 0, 0));
    EXPECT_THAT(received(costs.ranks), ElementsAre(0, 0, half, half, half, half, half, half));
    // 32 buckets to a chain, two to a round, and two more rounds to reach its end.
    EXPECT_EQ(costs.rounds, 18);
  }
}

TEST(Traffic, ABucketEntersEachNodeOnceEvenIfRanksAlternateBetweenNodes) {
  const Forecast costs = traffic({0, 1, 2, 1, 2, 1, 2}, {{0}}, {{1, 2, 3, 4, 5, 6}});
  EXPECT_THAT(received(costs.nodes), ElementsAre(0, kBytes, kBytes));
  EXPECT_THAT(sent(costs.nodes), ElementsAre(kBytes, kBytes, 0));
}

TEST(Traffic, TrainerReplicasShareTheSending) {
  const Forecast costs = traffic(nodes_of(5, 1), {{0, 1, 2, 3}}, {{4}});
  EXPECT_THAT(sent(costs.ranks), ElementsAre(kBytes / 4, kBytes / 4, kBytes / 4, kBytes / 4, 0));
}

TEST(Traffic, WhatARankOrItsNodeHoldsStaysOffTheLinks) {
  for (const Schedule schedule : {Schedule::relay, Schedule::broadcast}) {
    EXPECT_THAT(sent(traffic({0, 1}, {{0}, {1}}, {{0}, {1}}, schedule).ranks), Each(0));
  }
  EXPECT_THAT(sent(traffic({0, 0, 1, 1}, {{0, 2}}, {{1, 3}}).nodes), Each(0));
}

TEST(Traffic, ABroadcastReachesEverybody) {
  const Forecast costs = traffic(nodes_of(4, 1), {{0}, {1}}, {{2}, {3}}, Schedule::broadcast);
  EXPECT_THAT(received(costs.ranks), ElementsAre(kBytes / 2, kBytes / 2, kBytes, kBytes));
}

std::vector<std::int64_t> unavoidable(const Forecast& costs) {
  std::vector<std::int64_t> bytes;
  std::ranges::transform(costs.nodes, std::back_inserter(bytes),
                         &Forecast::Node::unavoidable_bytes);
  return bytes;
}

TEST(Traffic, WhatIsUnavoidableDoesNotDependOnTheSchedule) {
  const std::int64_t half = kBytes / 2;
  for (const Schedule schedule : {Schedule::relay, Schedule::broadcast}) {
    EXPECT_THAT(unavoidable(traffic({0, 1, 2, 2, 3, 4}, {{0, 1}}, {{2, 4}, {3, 5}}, schedule)),
                ElementsAre(half, half, kBytes, half, half));
    EXPECT_THAT(unavoidable(traffic({0, 1, 0, 2}, {{0}, {1}}, {{2}, {3}}, schedule)),
                ElementsAre(0, half, half));
  }
}

TEST(Rounds, AChainThroughEveryRankLeavesNoGapsInTheOthers) {
  constexpr int kShards = 8;
  constexpr int kEngines = 8;
  const TensorSpec cut{"cut", DType::uint8, {kShards * 200, 1024}};
  const TensorSpec whole{"whole", DType::uint8, {20, 1024}};
  const int size = kShards * (1 + kEngines);
  Roster roster(nodes_of(size, 1), std::vector<int>(size));
  for (int shard = 0; shard < kShards; ++shard) {
    Manifest manifest;
    want(manifest, {{cut, rows(cut, shard, kShards)}, {whole, rows(whole)}});
    std::vector<int> replicas;
    for (int rank = kShards + shard; rank < size; rank += kShards) {
      replicas.push_back(rank);
    }
    roster.add(Side::trainer, manifest, {shard});
    roster.add(Side::rollout, manifest, replicas);
  }
  // 220 buckets to a rank, two to a round, and the length of a chain.
  EXPECT_LE(make_plan(roster, {.bucket_bytes = 1024}).rounds, 110 + kEngines);
}

/// Two pipeline stages of four layers each, to one engine whose every layer needs memory to open.
Roster two_stages() {
  Roster roster(nodes_of(3, 1), {0, 1, 2});
  Manifest rollout;
  std::vector<Manifest> stages(2);
  for (int layer = 0; layer < 8; ++layer) {
    const TensorSpec tensor{text("layer", layer), kMatrix.dtype, kMatrix.shape};
    stages[layer / 4].entries.push_back({tensor, rows(tensor)});
    want(rollout, {{tensor, rows(tensor)}}, false);
  }
  roster.add(Side::rollout, rollout, {2});
  roster.add(Side::trainer, stages[0], {0});
  roster.add(Side::trainer, stages[1], {1});
  return roster;
}

TEST(Waves, AWaveDrawsOnSeveralStagesAtOnce) {
  const plan::Plan plan = make_plan(two_stages(), {.max_open_bytes = 2 * kBytes});
  std::vector<plan::Index> waves;
  std::ranges::transform(plan.pieces, std::back_inserter(waves), &plan::Piece::wave);
  EXPECT_THAT(waves, ElementsAre(1, 2, 3, 4, 1, 2, 3, 4));
}

TEST(Waves, AParameterLargerThanTheLimitGoesAlone) {
  const Roster roster = two_stages();
  const Forecast costs = count_traffic(roster, make_plan(roster, {.max_open_bytes = 100}), 8);
  EXPECT_EQ(costs.waves, 8);
  EXPECT_EQ(costs.ranks[2].open_bytes, kBytes);
}

}  // namespace
}  // namespace weightcast::test
