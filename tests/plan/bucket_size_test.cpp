// The size that a plan chooses for its buckets.
#include <gtest/gtest.h>

#include <numeric>

#include "plan/cluster.hpp"
#include "plan/stages.hpp"

namespace weightcast::test {
namespace {

constexpr std::int64_t kKiB = 1 << 10;
constexpr std::int64_t kMiB = 1 << 20;
constexpr std::int64_t kGiB = 1 << 30;
const Options kNccl{.transport = Transport::nccl};

/// For one trainer rank that sends `bytes` to engines of one rank each.
std::int64_t chosen(std::int64_t bytes, int engines, const Options& options = {},
                    int ranks_per_node = 1) {
  const TensorSpec tensor{"w", DType::uint8, {bytes}};
  plan::Manifest manifest;
  want(manifest, {{tensor, rows(tensor)}});
  std::vector<int> receivers(engines);
  std::iota(receivers.begin(), receivers.end(), 1);
  plan::Roster roster(nodes_of(engines + 1, ranks_per_node), nodes_of(engines + 1, 1));
  roster.add(plan::Side::trainer, manifest, {0});
  roster.add(plan::Side::rollout, manifest, receivers);
  plan::Plan plan;
  find_pieces(roster, std::nullopt, {}, plan);
  return choose_bucket_size(roster, plan, options);
}

TEST(BucketSize, OnHostsItIsBoundedHoweverLargeTheModel) {
  for (const std::int64_t bytes : {256 * kMiB, 2560 * kMiB, 128 * kGiB}) {
    for (const int engines : {1, 7, 100}) {
      EXPECT_EQ(chosen(bytes, engines), (engines == 1 ? 512 : 256) * kKiB);
      EXPECT_EQ(chosen(bytes, engines, {.transport = Transport::torch}),
                engines == 1 ? kMiB : 256 * kKiB);
      EXPECT_EQ(chosen(bytes, engines, {}, engines + 1), 512 * kKiB);
      EXPECT_EQ(chosen(bytes, engines, {.delta = true}), 2 * kMiB);
    }
  }
}

TEST(BucketSize, ASmallUpdateOverALongRelayGetsSmallBuckets) {
  EXPECT_EQ(chosen(64 * kMiB, 1), 512 * kKiB);
  EXPECT_EQ(chosen(64 * kMiB, 2), 256 * kKiB);
  EXPECT_EQ(chosen(64 * kMiB, 7), 64 * kKiB);
  EXPECT_EQ(chosen(64 * kMiB, 7, {.schedule = Schedule::broadcast}), 256 * kKiB);
  EXPECT_EQ(chosen(100, 7), 64 * kKiB);
  EXPECT_EQ(chosen(0, 7), 64 * kKiB);
}

TEST(BucketSize, OnNcclItIsAsLargeAsTheRelayAllows) {
  EXPECT_EQ(chosen(16 * kGiB, 1, kNccl), 32 * kMiB);
  EXPECT_EQ(chosen(160 * kGiB, 1, kNccl), 32 * kMiB);
  EXPECT_EQ(chosen(16 * kGiB, 16, kNccl), 8 * kMiB);
  EXPECT_EQ(chosen(16 * kGiB, 8, {.transport = Transport::nccl, .ring_slots = 16}), 8 * kMiB);
  EXPECT_EQ(chosen(16 * kGiB, 500, kNccl), 4 * kMiB);
}

TEST(BucketSize, ItGrowsBeforeTheBucketsGetTooMany) { EXPECT_EQ(chosen(4096 * kGiB, 1), 8 * kMiB); }

}  // namespace
}  // namespace weightcast::test
