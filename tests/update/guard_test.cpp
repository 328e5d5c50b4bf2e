// The guards, with the trainer's shards on this run's device. tests/python/guards has more cases.
#include <gtest/gtest.h>

#include <cmath>

#include "base/throws.hpp"
#include "update/peer.hpp"

namespace weightcast::test {
namespace {

/// Ranks 0 and 1 are replicas, and the last rank is an engine.
class Guards : public testing::Test {
 protected:
  void SetUp() override {
    peer.options.bucket_bytes = 256;
    if (!is_last()) {
      embed = peer.offer(local(kEmbed), {}, /*on_gpu=*/true);
      head = peer.offer(local(kHead), {}, /*on_gpu=*/true);
      peer.write_sources(1);
    }
  }

  void want_both() {
    if (is_last()) {
      peer.want(local(kEmbed), {}, /*on_gpu=*/true);
      peer.want(local(kHead), {}, /*on_gpu=*/true);
    }
    peer.connect();
  }

  /// Unlike `Peer::update`, it sends the shards as they are.
  Report send(Version version) {
    return is_last() ? peer.broadcaster->receive().value() : peer.broadcaster->update(version);
  }

  static void set(const at::Tensor& tensor, double value) {
    modify(tensor, [&](const at::Tensor& it) { it[7][3].fill_(value); });
  }

  static inline const TensorSpec kEmbed{"embed", DType::bfloat16, {40, 24}};
  static inline const TensorSpec kHead{"head", DType::bfloat16, {40, 24}};
  Peer peer;
  at::Tensor embed;
  at::Tensor head;
};

TEST_F(Guards, ANanOrANewInfinityLeavesTheOldVersionServing) {
  want_both();
  send(1);
  for (const auto& [value, words] :
       {std::pair(NAN, "a NaN in head"), std::pair(INFINITY, "a new infinity in head")}) {
    if (rank() == 1) {
      set(head, value);
    }
    EXPECT_THAT([&] { send(2); }, throws<WeightsError>("rank 1", words));
    EXPECT_TRUE(peer.serves(1));
  }
  peer.update(3);
  EXPECT_TRUE(peer.serves(3));
}

TEST_F(Guards, TheFirstReplicaSendsWhatTheSecondHasDriftedFrom) {
  want_both();
  if (rank() == 1) {
    modify(embed, [](const at::Tensor& it) { it.zero_(); });
  }
  EXPECT_THAT(send(1).diverged, testing::ElementsAre("embed"));
  EXPECT_TRUE(peer.serves(1));
  EXPECT_TRUE(peer.update(2).diverged.empty());
  EXPECT_TRUE(peer.serves(2));
}

TEST_F(Guards, ATieIsServedOnlyWhileBothTensorsAreEqual) {
  if (is_last()) {
    const at::Tensor tied = peer.want(local(kEmbed), {}, /*on_gpu=*/true);
    peer.rollout->parameters.push_back({"head", {local(kHead)}, {tied}});
  }
  peer.connect();
  EXPECT_THAT([&] { send(1); }, throws<WeightsError>("embed and head"));
  if (!is_last()) {
    modify(head, [&](const at::Tensor& it) { it.copy_(to_host(embed)); });
  }
  send(1);
  EXPECT_TRUE(peer.serves(1));
}

TEST_F(Guards, AStepBeforeTheSourceIsFreeIsNeverCommitted) {
  peer.options.mode = Mode::staged;
  want_both();
  send(1);
  if (is_last()) {
    barrier();
    EXPECT_THAT([&] { send(2); }, throws<WeightsError>("changed head"));
  } else {
    const PendingUpdate pending = peer.broadcaster->update_async(2);
    synchronize();
    modify(head, [](const at::Tensor& it) { it.zero_(); });
    barrier();
    EXPECT_THAT([&] { pending.result(); }, throws<WeightsError>("changed head"));
  }
  EXPECT_TRUE(peer.serves(1));
}

}  // namespace
}  // namespace weightcast::test
