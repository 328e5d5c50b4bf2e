// Buckets that enter a node through each of its GPUs. The trainer has a host to itself, and two
// more hosts have three engines each.
#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <atomic>

#include "base/text.hpp"
#include "base/throws.hpp"
#include "support/gpu.hpp"
#include "update/peer.hpp"

namespace weightcast::test {
namespace {

constexpr std::int64_t kBucket = 4 << 10;
constexpr std::int64_t kBuckets = 36;

class Rotation : public testing::Test {
 protected:
  Rotation() {
    peer.options.bucket_bytes = kBucket;
    peer.tap->host = text("host", host());
    if (rank() == 0) {
      peer.offer(tensor("w"), {}, true);
    } else {
      peer.want(tensor("w"), {}, true);
    }
  }

  static int host() { return (rank() + 2) / 3; }
  static LocalTensor tensor(const char* name) {
    return local({name, DType::float32, {kBuckets, kBucket / 4}});
  }

  Report expect_update(Version version) {
    const Report report = peer.update(version);
    EXPECT_TRUE(peer.serves(version));
    return report;
  }

  /// How many buckets enter the host at this rank. The first rank there to get a bucket marks it,
  /// and so that update fails.
  int count_entries() {
    const Bytes mark(16, static_cast<std::byte>(host()));
    std::atomic<int> entries = 0;
    tap_gpu_transport([&](std::span<std::byte> bytes) {
      if (bytes.size() == kBucket && !std::ranges::equal(bytes.first(mark.size()), mark)) {
        std::ranges::copy(mark, bytes.begin());
        ++entries;
      }
    });
    EXPECT_THROW(peer.update(9), ChecksumError);
    tap_gpu_transport({});
    return entries;
  }

  Peer peer;
};

TEST_F(Rotation, AThirdOfTheBucketsEnterAtEachRank) {
  peer.connect();
  EXPECT_EQ(expect_update(1).bytes_received_max, kBucket * kBuckets);
  peer.check();
  EXPECT_EQ(count_entries(), rank() == 0 ? 0 : kBuckets / 3);
}

TEST_F(Rotation, WavesArriveInOrder) {
  peer.options.max_open_bytes = kBucket * kBuckets;
  for (const char* name : {"a", "b", "c"}) {
    if (rank() == 0) {
      peer.offer(tensor(name));
    } else {
      peer.want_reversed(tensor(name));
    }
  }
  peer.connect();
  expect_update(1);
  expect_update(2);
  EXPECT_NEAR(count_entries(), rank() == 0 ? 0 : 4 * kBuckets / 3, 4);
}

TEST_F(Rotation, RanksThatShareAGpuReadEveryRotation) {
  peer.options.share_rings = true;
  share_device(rank() == 6 ? 4 : rank());
  peer.connect();
  expect_update(1);
  peer.check();
  const std::array entries{0, 12, 12, 12, 18, 18, 0};
  EXPECT_EQ(count_entries(), entries.at(rank()));
}

TEST_F(Rotation, DeltasKeepTheirLengthsThoughBucketsOvertakeOneAnother) {
  peer.options.delta = true;
  peer.connect();
  expect_update(1);
  for (const Version version : {kNudged + 1, kNudged + 2}) {
    EXPECT_EQ(expect_update(version).delta_buckets, kBuckets);
  }
}

TEST_F(Rotation, DamageOnAnyRotationIsNeverServed) {
  peer.connect();
  expect_update(1);
  for (int bucket = 0; bucket < 6; ++bucket) {
    tap_gpu_transport([bucket, next = 0](std::span<std::byte> bytes) mutable {
      if (rank() == 5 && bytes.size() > 1 && next++ == bucket) {
        bytes[0] ^= std::byte{1};
      }
    });
    EXPECT_THAT([&] { peer.update(2); }, throws<ChecksumError>("rank 5 on host2 from rank 0"));
  }
  tap_gpu_transport({});
  expect_update(2);
}

TEST_F(Rotation, TheCycleClosesOverADroppedEngine) {
  peer.options.min_engines = 5;
  peer.options.timeout = std::chrono::seconds(2);
  peer.connect();
  expect_update(1);
  if (rank() == 5) {
    barrier();
    EXPECT_THROW(peer.update(2), DroppedError);
    return;
  }
  EXPECT_EQ(expect_update(2).engines, 5);
  barrier();
  expect_update(3);
  EXPECT_EQ(count_entries(), rank() == 0 ? 0 : kBuckets / (host() == 1 ? 3 : 2));
}

}  // namespace
}  // namespace weightcast::test
