#include "plan/scenario.hpp"

#include <algorithm>
#include <map>
#include <span>

#include "base/text.hpp"
#include "plan/cluster.hpp"
#include "support/quantisations.hpp"

namespace weightcast::test {
namespace {

using plan::Manifest;

/// Cuts that fall on the edges of blocks, or not.
std::vector<Box> halves(const Box& box, Dice& dice) {
  const int dim = dice.between(0, std::ssize(box.extent) - 1);
  const int cut = dice.pick<int>({1, 32, 128, 128});
  if (cut >= box.extent[dim]) {
    return {box};
  }
  std::vector<Box> boxes{box, box};
  boxes[0].extent[dim] = cut;
  boxes[1].offset[dim] += cut;
  boxes[1].extent[dim] -= cut;
  return boxes;
}

/// Mostly has the entry want a box of its codes and one of its scales, if it can be quantised.
void maybe_derive(Manifest::Entry& entry, Dice& dice) {
  const plan::Recipe recipe{{kSlimeQuantisations.at(dice.between(0, 3)),
                             dice.pick<DType>({DType::bfloat16, DType::float32})}};
  const Box all = Box::whole(entry.box.extent);
  if (all.extent.elements() == 0 || !recipe.encoding.is_whole(all, all) || dice.one_in(4)) {
    return;
  }
  plan::Derivation& derivation = entry.derivation.emplace(plan::Derivation{recipe, {}});
  for (const plan::Output output : recipe.encoding.outputs()) {
    derivation.crops.push_back({output, dice.box_in(recipe.output_of(output, all).extent)});
  }
}

}  // namespace

Scenario random_scenario(Dice& dice) {
  const int size = dice.between(1, 9);
  Scenario scenario{{}, std::vector<Manifest>(size), std::vector<Manifest>(size), {}};
  for (int rank = 0; rank < size; ++rank) {
    scenario.nodes.push_back(dice.between(0, std::min(rank, 3)));
  }
  std::vector<TensorSpec> tensors;
  const int trainers = dice.between(1, size);
  for (int count = dice.between(1, 8); count > 0; --count) {
    tensors.push_back({text("t", count), static_cast<DType>(dice.between(0, 11)), dice.shape()});
    for (int copies = dice.between(1, 2); copies > 0; --copies) {
      for (const Box& box : dice.partition(tensors.back().shape)) {
        scenario.offers[dice.between(0, trainers - 1)].entries.push_back(
            {tensors.back(), box, 0, true});
      }
    }
  }
  for (int rank = dice.between(0, size - 1); rank < size; ++rank) {
    if (rank > 0 && dice.one_in(2)) {
      scenario.wants[rank] = scenario.wants[rank - 1];
      continue;
    }
    for (int parameters = dice.between(0, 6); parameters > 0; --parameters) {
      std::vector<std::pair<TensorSpec, Box>> parts;
      for (int count = dice.between(1, 3); count > 0; --count) {
        const TensorSpec tensor = dice.pick(tensors);
        parts.emplace_back(tensor, dice.box_in(tensor.shape));
      }
      want(scenario.wants[rank], parts, dice.one_in(3));
    }
  }
  scenario.options = {.schedule = dice.pick<Schedule>({Schedule::relay, Schedule::broadcast}),
                      .transport = dice.pick<Transport>({Transport::mpi, Transport::nccl}),
                      .bucket_bytes = dice.pick<int>({8, 37, 64, 200, 4096}),
                      .ring_slots = dice.pick<int>({2, 3, 8, 13}),
                      .max_open_bytes = dice.pick<int>({0, 100, 1000, 1 << 30})};
  return scenario;
}

void add_matrices(Scenario& scenario, Dice& dice) {
  std::vector<TensorSpec> tensors;
  for (int count = dice.between(1, 3); count > 0; --count) {
    tensors.push_back({text("m", count), DType::bfloat16,
                       dice.pick<Shape>({{3, 64}, {130, 2}, {2, 260}, {2, 2, 96}})});
    for (int copies = dice.between(1, 2); copies > 0; --copies) {
      for (const Box& box : halves(Box::whole(tensors.back().shape), dice)) {
        scenario.offers[dice.between(0, std::ssize(scenario.offers) - 1)].entries.push_back(
            {tensors.back(), box, 0, true});
      }
    }
  }
  for (Manifest& manifest : scenario.wants) {
    for (int parameters = dice.between(0, 2); parameters > 0; --parameters) {
      std::vector<std::pair<TensorSpec, Box>> parts;
      for (int count = dice.between(1, 2); count > 0; --count) {
        const TensorSpec tensor = dice.pick(tensors);
        parts.emplace_back(tensor, dice.pick(halves(Box::whole(tensor.shape), dice)));
      }
      want(manifest, parts, false, false);
      manifest.parameters.back().open_bytes *= dice.between(0, 1);
      for (Manifest::Entry& entry : std::span(manifest.entries).last(parts.size())) {
        maybe_derive(entry, dice);
      }
    }
  }
}

void share_rings(Scenario& scenario, Dice& dice) {
  plan::Sharing& sharing = scenario.sharing;
  sharing.through_firsts = scenario.options.schedule == Schedule::broadcast || dice.one_in(2);
  std::map<std::pair<int, int>, int> firsts;
  for (int rank = 0; rank < std::ssize(scenario.nodes); ++rank) {
    const std::pair place(scenario.nodes[rank], dice.between(0, 1));
    if (sharing.through_firsts && !scenario.offers[rank].entries.empty()) {
      firsts.erase(place);
    }
    sharing.firsts.push_back(firsts.emplace(place, rank).first->second);
  }
}

void maybe_stream(Scenario& scenario, Dice& dice) {
  scenario.streamed = dice.one_in(3);
  for (Manifest& manifest : scenario.offers) {
    manifest.streamed = scenario.streamed;
  }
}

plan::Roster roster_of(const Scenario& scenario) {
  plan::Roster roster(scenario.nodes, std::vector<int>(scenario.nodes.size()), scenario.sharing);
  for (const plan::Side side : {plan::Side::rollout, plan::Side::trainer}) {
    const auto& manifests = side == plan::Side::trainer ? scenario.offers : scenario.wants;
    std::map<Bytes, std::vector<int>> replicas;
    for (int rank = 0; rank < roster.size(); ++rank) {
      replicas[encode(manifests[rank])].push_back(rank);
    }
    for (const auto& [bytes, ranks] : replicas) {
      roster.add(side, manifests[ranks.front()], ranks);
    }
  }
  return roster;
}

}  // namespace weightcast::test
