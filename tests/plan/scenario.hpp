// Random jobs to plan for.
#pragma once

#include <vector>

#include "plan/dice.hpp"
#include "plan/plan.hpp"

namespace weightcast::test {

struct Scenario {
  std::vector<int> nodes;
  std::vector<plan::Manifest> offers;  // by rank
  std::vector<plan::Manifest> wants;
  Options options;
  plan::Sharing sharing = {};
  bool streamed = false;
};

[[nodiscard]] Scenario random_scenario(Dice& dice);

/// Adds matrices, which most parameters would take quantised, each in its own way.
void add_matrices(Scenario& scenario, Dice& dice);

/// Splits each node into groups of local peers. Under NCCL, only a group's first rank may be a
/// trainer.
void share_rings(Scenario& scenario, Dice& dice);

/// Makes the trainer's shards a stream, one time in three.
void maybe_stream(Scenario& scenario, Dice& dice);

[[nodiscard]] plan::Roster roster_of(const Scenario& scenario);

}  // namespace weightcast::test
