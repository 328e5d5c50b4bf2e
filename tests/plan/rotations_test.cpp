// How plans between GPUs use the NICs of a node.
#include <gtest/gtest.h>

#include <map>
#include <numeric>

#include "base/text.hpp"
#include "plan/cluster.hpp"
#include "plan/links.hpp"
#include "plan/rails.hpp"

namespace weightcast::test {
namespace {

constexpr int kBucketsToRotate = 960;

/// Rank 0 sends tensors of these many buckets to all other ranks. Unless they land in place, each
/// is a wave.
struct Fanout {
  Fanout(const std::vector<int>& nodes, const std::vector<int>& buckets, bool in_place = true)
      : roster(nodes, std::vector<int>(nodes.size())) {
    plan::Manifest manifest;
    for (const int count : buckets) {
      const TensorSpec tensor{text("w", manifest.entries.size()), DType::uint8, {count, 64}};
      want(manifest, {{tensor, rows(tensor)}}, in_place);
    }
    std::vector<int> engines(nodes.size() - 1);
    std::iota(engines.begin(), engines.end(), 1);
    roster.add(plan::Side::rollout, manifest, engines);
    roster.add(plan::Side::trainer, manifest, {0});
  }

  [[nodiscard]] plan::Plan over(Transport transport, int ring_slots = 8) const {
    return make_plan(roster, {.transport = transport,
                              .bucket_bytes = 64,
                              .ring_slots = ring_slots,
                              .max_open_bytes = 0});
  }

  /// How many buckets each rank takes from another node.
  [[nodiscard]] std::vector<int> entries(const plan::Plan& plan) const {
    std::vector<int> counts(roster.size());
    for (const plan::Bucket& bucket : plan.buckets) {
      for (int from = bucket.source; const int to : plan.routes[bucket.route].receivers) {
        counts[to] += roster.nodes()[from] != roster.nodes()[to] ? 1 : 0;
        from = to;
      }
    }
    return counts;
  }

  plan::Roster roster;
};

/// The trainer's node, and then nodes with these many engines.
std::vector<int> nodes_with(const std::vector<int>& engines) {
  std::vector<int> nodes{0};
  for (const int count : engines) {
    nodes.insert(nodes.end(), count, nodes.back() + 1);
  }
  return nodes;
}

TEST(Rotations, BucketsEnterThroughAllGpusEquallyInNoMoreRounds) {
  for (const std::vector<int>& engines : {std::vector{8, 8, 8}, {2, 2}, {4, 1, 4}, {3, 8, 5}}) {
    const Fanout job(nodes_with(engines), {kBucketsToRotate});
    for (const Transport transport : {Transport::nccl, Transport::ucx}) {
      const plan::Plan plan = job.over(transport);
      const std::vector<int> entries = job.entries(plan);
      for (int rank = 1; rank < job.roster.size(); ++rank) {
        EXPECT_EQ(entries[rank], kBucketsToRotate / engines[job.roster.nodes()[rank] - 1]);
      }
      EXPECT_EQ(plan.rounds, job.over(Transport::mpi).rounds);
    }
  }
}

TEST(Rotations, NorDoesARingWithAnOddCapacityTakeMoreRounds) {
  const Fanout job(nodes_with({8, 8}), {kBucketsToRotate});
  for (const int ring_slots : {2, 12}) {
    EXPECT_LE(job.over(Transport::nccl, ring_slots).rounds,
              job.over(Transport::mpi, ring_slots).rounds + 8);
  }
}

TEST(Rotations, HostsKeepOneChain) {
  const Fanout job(nodes_with({8, 8}), {kBucketsToRotate});
  EXPECT_EQ(job.over(Transport::mpi).routes.size(), 1);
  EXPECT_EQ(job.over(Transport::torch).routes.size(), 1);
}

TEST(Rotations, ARankHasTwoNeighboursOnItsNode) {
  const Fanout job(nodes_with({3, 8, 5}), {kBucketsToRotate});
  const std::vector<int>& nodes = job.roster.nodes();
  const std::vector<plan::Links> links = find_links(job.roster, job.over(Transport::nccl));
  for (int rank = 1; rank < job.roster.size(); ++rank) {
    const auto is_near = [&](const plan::Link& link) { return nodes[link.peer] == nodes[rank]; };
    EXPECT_EQ(std::ranges::count_if(links[rank], is_near), 2);
  }
}

TEST(Rotations, OnlyALongWaveIsRotated) {
  const std::vector<int> nodes = nodes_with({8});
  const Fanout brief(nodes, {32, 32, 32}, false);
  EXPECT_EQ(brief.entries(brief.over(Transport::nccl))[1], 96);
  const Fanout lasting(nodes, {256, 256, 256}, false);
  const plan::Plan plan = lasting.over(Transport::nccl);
  EXPECT_NEAR(lasting.entries(plan)[1], 96, 6);
  EXPECT_LE(plan.rounds, lasting.over(Transport::mpi).rounds * 17 / 16);
}

TEST(Rails, NoNicGetsMoreSendsInARoundThanARankDoes) {
  // Each of a node's four trainer ranks has a slice for each rank of an engine on four nodes.
  const TensorSpec tensor{"w", DType::uint8, {12, 1024}};
  plan::Roster roster(nodes_of(20, 4), std::vector<int>(20));
  for (int rank = 0; rank < 20; ++rank) {
    plan::Manifest manifest;
    // The slices go rail by rail, so the first buckets all want one rail.
    const int first_column = 64 * ((4 * (rank % 4)) + (rank / 4) - 1);
    const Box columns{{0, first_column}, {12, 64}};
    want(manifest, {{tensor, rank < 4 ? rows(tensor, rank, 4) : columns}});
    roster.add(rank < 4 ? plan::Side::trainer : plan::Side::rollout, manifest, {rank});
  }
  const auto most_on_a_rail = [&](Transport transport) {
    const plan::Plan plan = make_plan(roster, {.transport = transport, .bucket_bytes = 64});
    std::map<std::pair<plan::Index, int>, int> sends;
    int most = 0;
    for (const plan::Bucket& bucket : plan.buckets) {
      most = std::max(most, ++sends[{bucket.round, plan.routes[bucket.route].receivers[0] % 4}]);
    }
    return most;
  };
  EXPECT_EQ(most_on_a_rail(Transport::nccl), 2);
  EXPECT_GT(most_on_a_rail(Transport::ucx), 2) << "without PXN, each sender has its own NIC";
}

TEST(Rails, RanksThatLeftOrShareAGpuTakeNoNumber) {
  // Rank 1 has left, and rank 4 is on rank 2's GPU.
  plan::Roster roster({0, 0, 0, 1, 0, 1}, std::vector<int>(6), {{0, 1, 2, 3, 2, 5}, true});
  roster.add(plan::Side::rollout, {}, {0, 2, 3, 4, 5});
  const plan::Rails rails(roster);
  EXPECT_EQ(rails.ranks_on(0), std::vector({0, 2}));
  EXPECT_EQ(rails.gpu_of(4), 1);
  EXPECT_EQ(rails.proxy(0, 5), 2);
}

}  // namespace
}  // namespace weightcast::test
