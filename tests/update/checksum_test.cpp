// Buckets that are damaged on their way.
#include <gtest/gtest.h>

#include "base/throws.hpp"
#include "support/gpu.hpp"
#include "update/four_layers.hpp"

namespace weightcast::test {
namespace {

using Damage = std::function<void(std::span<std::byte>)>;

void flip_a_bit(std::span<std::byte> bytes) { bytes[bytes.size() / 2] ^= std::byte{1}; }

class Checksums : public EitherMode {
 protected:
  /// Damages everything that reaches this rank over the wire.
  void damage(const Damage& harm) const {
    peer.tap->damages = harm;
    tap_gpu_transport(harm);
  }
  /// Nobody relays what reaches the last rank, so the damage is its alone.
  void damage_last_rank(const Damage& harm) const { damage(is_last() ? harm : Damage()); }
};

INSTANTIATE_TEST_SUITE_P(Modes, Checksums, kModes, name_mode);

TEST_P(Checksums, OneFlippedBitInAnyBucketFailsTheUpdateEverywhereAndIsNeverServed) {
  for (const Schedule schedule : {Schedule::relay, Schedule::broadcast}) {
    peer.options.schedule = schedule;
    start();
    for (int bucket = 0; bucket < 4; ++bucket) {
      damage_last_rank([bucket, next = 0](std::span<std::byte> bytes) mutable {
        if (next++ == bucket) {
          flip_a_bit(bytes);
        }
      });
      EXPECT_THAT([&] { peer.update(2); },
                  throws<ChecksumError>(text("reached rank ", size() - 1, " on host from rank 0")));
      damage_last_rank({});
      expect_nothing_published();
    }
    peer.update(2);
    expect_unharmed(2);
  }
}

TEST_P(Checksums, StaleRepeatedAndExchangedBucketsShow) {
  std::vector<Bytes> first;  // the buckets of version 1
  peer.connect();
  damage_last_rank([&](auto bytes) { first.emplace_back(bytes.begin(), bytes.end()); });
  peer.update(1);
  const auto replay = [&](Version version, std::array<int, 4> order) {
    damage_last_rank([&first, order, next = 0](std::span<std::byte> bytes) mutable {
      if (const int bucket = order.at(next++); bucket >= 0) {
        std::ranges::copy(first.at(bucket), bytes.begin());
      }
    });
    peer.update(version);
  };
  EXPECT_NO_THROW(replay(1, {0, 1, 2, 3}));
  EXPECT_THROW(replay(2, {-1, -1, 2, -1}), ChecksumError);
  EXPECT_THROW(replay(1, {0, 0, 2, 3}), ChecksumError);
  EXPECT_THROW(replay(1, {1, 0, 2, 3}), ChecksumError);
  EXPECT_THROW(replay(1, {3, 2, 1, 0}), ChecksumError);
  damage_last_rank({});
  expect_nothing_published();
}

TEST_P(Checksums, ARankThatReadsALocalPeersRingHasItsOwn) {
  peer.options.share_rings = true;
  peer.tap->host = rank() == 0 ? "near" : "far";
  share_device(rank() == 0 ? 0 : 1);
  start();
  if (rank() == 1) {
    damage(flip_a_bit);
  }
  EXPECT_THAT([&] { peer.update(2); },
              throws<ChecksumError>("rank 1 on far from rank 0", "rank 2 on far from rank 0"));
  damage({});
  expect_nothing_published();
}

TEST_P(Checksums, WithoutThemDamagePassesUnseenUntilACheck) {
  peer.options.checksums = false;
  start();
  damage_last_rank(flip_a_bit);
  peer.update(2);
  EXPECT_EQ(static_cast<bool>(peer.serves(2)), !is_last());
  EXPECT_THROW(peer.check(), MismatchError);
}

}  // namespace
}  // namespace weightcast::test
