// What holds for every plan, tried on random ones.
#include <gtest/gtest.h>

#include <algorithm>

#include "base/text.hpp"
#include "plan/cluster.hpp"
#include "plan/player.hpp"
#include "plan/traffic.hpp"
#include "weightcast/error.hpp"

namespace weightcast::test {
namespace {

TEST(PlanProperty, EveryWantedElementArrivesOnceWithinTheRingAndTheWave) {
  for (int seed = 0; seed < 1500 && !HasFailure(); ++seed) {
    SCOPED_TRACE(text("seed ", seed));
    Dice dice(seed);
    const Scenario scenario = random_scenario(dice);
    const plan::Roster roster = roster_of(scenario);
    const plan::Plan plan = make_plan(roster, scenario.options);
    const Forecast costs = count_traffic(roster, plan, scenario.options.ring_slots);
    for (int rank = 0; const Played& player : play(scenario, roster, plan)) {
      const Forecast::Rank& cost = costs.ranks[rank++];
      EXPECT_EQ(player.schedule.slots * player.schedule.slot_bytes, cost.ring_bytes);
      EXPECT_LE(player.most_open_bytes, cost.open_bytes);
    }
  }
}

TEST(PlanProperty, SoItDoesThroughSharedRingsAndFromStreams) {
  std::int64_t borrowed = 0;
  for (int seed = 0; seed < 1500 && !HasFailure(); ++seed) {
    SCOPED_TRACE(text("seed ", seed));
    Dice dice(seed);
    Scenario scenario = random_scenario(dice);
    share_rings(scenario, dice);
    maybe_stream(scenario, dice);
    const plan::Roster roster = roster_of(scenario);
    for (const Played& player : play(scenario, roster, make_plan(roster, scenario.options))) {
      borrowed += std::ranges::count_if(player.schedule.ops,
                                        [](const plan::BucketOp& it) { return !!it.lender; });
    }
  }
  EXPECT_GT(borrowed, 1000);
}

TEST(PlanProperty, SoItDoesAlongRotatedChains) {
  std::size_t rotations = 0;
  for (int seed = 0; seed < 500 && !HasFailure(); ++seed) {
    SCOPED_TRACE(text("seed ", seed));
    Dice dice(seed);
    Scenario scenario = random_scenario(dice);
    // Engines that are all alike have the longest chains.
    std::ranges::fill(scenario.wants, plan::Manifest(scenario.wants.back()));
    scenario.options.schedule = Schedule::relay;
    if (dice.one_in(2)) {
      share_rings(scenario, dice);
    }
    maybe_stream(scenario, dice);
    const plan::Roster roster = roster_of(scenario);
    scenario.options.transport = Transport::mpi;
    const std::size_t chains = make_plan(roster, scenario.options).routes.size();
    scenario.options.transport = Transport::nccl;
    const plan::Plan plan = make_plan(roster, scenario.options);
    play(scenario, roster, plan);
    rotations += plan.routes.size() - chains;
  }
  EXPECT_GT(rotations, 300);
}

TEST(PlanProperty, WhatATrainerQuantisesIsWholeBlocksOfEachEngine) {
  std::int64_t encoded = 0;
  std::int64_t cut = 0;
  for (int seed = 0; seed < 200 && !HasFailure(); ++seed) {
    SCOPED_TRACE(text("seed ", seed));
    Dice dice(seed);
    Scenario scenario = random_scenario(dice);
    add_matrices(scenario, dice);
    share_rings(scenario, dice);
    maybe_stream(scenario, dice);
    const plan::Roster roster = roster_of(scenario);
    const plan::Plan plan = make_plan(roster, scenario.options);
    play(scenario, roster, plan);
    for (const std::vector<plan::Quantiser>& quantisers : plan.quantisers) {
      encoded += std::ranges::count(quantisers, plan::Quantiser::trainer);
      cut += std::ranges::count(quantisers, plan::Quantiser::engine);
    }
  }
  EXPECT_GT(encoded, 100);
  EXPECT_GT(cut, 100);
}

TEST(PlanProperty, ADerivationThatNoEngineCouldAskForIsRefused) {
  const auto add = [](const TensorSpec& tensor, DType cast, const plan::Crop& crop,
                      bool is_partner = false) {
    plan::Manifest manifest;
    want(manifest, {{tensor, Box::whole(tensor.shape)}});
    manifest.entries[0].derivation = {{{Quantisation(), cast}}, {crop}, is_partner};
    plan::Roster({0}, {0}).add(plan::Side::rollout, manifest, {0});
  };
  const DType wide = DType::bfloat16;
  const plan::Crop codes{plan::Output::values, Box::whole({4, 4})};
  EXPECT_NO_THROW(add({"w", wide, {4, 4}}, wide, codes));
  EXPECT_THROW(add({"w", wide, {4, 4}}, wide, codes, true), PlanError);
  EXPECT_THROW(add({"w", wide, {4, 4}}, wide, {plan::Output::scales, codes.box}), PlanError);
  EXPECT_THROW(add({"w", wide, {4, 4}}, wide, {plan::Output::global_scale, Box::whole({1, 1})}),
               PlanError);
  EXPECT_THROW(add({"w", wide, {4, 4}}, DType::int8, codes), PlanError);
  EXPECT_THROW(add({"w", DType::int8, {4, 4}}, wide, codes), PlanError);
  EXPECT_THROW(add({"w", wide, {4}}, wide, codes), PlanError);
  EXPECT_THROW(add({"w", wide, {1, 1, 4, 4}}, wide, codes), PlanError);
}

}  // namespace
}  // namespace weightcast::test
