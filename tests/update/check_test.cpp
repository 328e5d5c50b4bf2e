// check(). Ranks 0 and 1 are trainers, and the others engines.
#include <gtest/gtest.h>

#include "base/text.hpp"
#include "base/throws.hpp"
#include "plan/cluster.hpp"
#include "update/peer.hpp"

namespace weightcast::test {
namespace {

const TensorSpec kPlain{"plain", DType::bfloat16, {16, 24}};
const TensorSpec kSquare{"square", DType::bfloat16, {16, 16}};
const TensorSpec kLossy{"lossy", DType::float32, {16, 8}};
const TensorSpec kNorm{"norm", DType::float32, {16}};

class Check : public testing::Test {
 protected:
  Check() {
    peer.options.bucket_bytes = 100;
    if (is_trainer()) {
      for (const TensorSpec& tensor : {kPlain, kSquare, kLossy}) {
        shards.push_back(peer.offer(local(tensor, rows(tensor, rank(), 2)), {}, true));
      }
      shards.push_back(peer.offer(local(kNorm)));
    } else {
      peer.want(local(kPlain), {}, true);
      peer.want_transposed(local(kSquare));
      peer.want_reversed(local(kLossy));
      LocalTensor padded = local(kNorm);
      padded.spec.shape = {20};
      padded.padding = {{{16}, {4}}};
      peer.want(padded);
    }
  }

  static bool is_trainer() { return rank() < 2; }
  static std::string on_last(const char* name) { return text(name, " (on rank ", size() - 1, ")"); }

  /// After an update, the last rank does something to a parameter's runtime tensor.
  void expect_caught(std::size_t parameter, const std::function<void(const at::Tensor&)>& damage,
                     const auto&... words) {
    peer.update(1);
    peer.check();
    if (is_last()) {
      modify(peer.memory(parameter), damage);
    }
    EXPECT_THAT([&] { peer.check(); }, throws<MismatchError>(words...));
  }

  bool stays_when_the_last_leaves() {
    if (is_last()) {
      peer.broadcaster.value().leave();
    }
    barrier();
    return !is_last();
  }

  Peer peer;
  Tensors shards;
};

void flip_a_bit(const at::Tensor& tensor) { tensor.view(at::kByte).view({-1})[5].bitwise_xor_(1); }

TEST_F(Check, PassesWithoutMovingAWeightOrStoppingAStep) {
  if (peer.rollout) {
    peer.rollout->pause = [&, updates = 0]() mutable { EXPECT_EQ(++updates, 1); };
  }
  peer.connect();
  peer.update(1);
  const auto step = is_trainer() ? std::nullopt : peer.broadcaster->gate().try_enter();
  peer.tap->transfers = 0;
  peer.check();
  EXPECT_EQ(peer.tap->transfers, 0);
  EXPECT_TRUE(peer.holds(1));
}

TEST_F(Check, NamesTheTensorAndTheRankOfOneWrongBit) {
  peer.connect();
  expect_caught(0, flip_a_bit, "differ from the trainer: " + on_last("plain"));
  expect_caught(1, flip_a_bit, "differ from the trainer: " + on_last("square"));
  expect_caught(2, flip_a_bit, "not as their layout made them: " + on_last("lossy"));
}

TEST_F(Check, CatchesRightValuesInWrongPlaces) {
  peer.connect();
  expect_caught(0, [](const auto& tensor) { tensor.copy_(tensor.roll(8, 0)); }, on_last("plain"));
  expect_caught(1, [](const auto& tensor) { tensor.copy_(tensor.t().clone()); }, on_last("square"));
}

TEST_F(Check, CoversPadding) {
  peer.connect();
  expect_caught(3, [](const auto& tensor) { tensor[18].fill_(1); }, on_last("norm"));
}

TEST_F(Check, HoldsLossyParametersToTheTrainerToo) {
  peer.connect();
  peer.update(1);
  peer.update(2, {{"plain", "square", "norm"}});
  EXPECT_THAT([&] { peer.check(); },
              throws<MismatchError>("differ from the trainer: lossy (on rank 2)"));
  peer.update(2, {{"lossy"}});
  peer.check();
}

TEST_F(Check, CoversEnginesThatKeepAnotherDtype) {
  if (!is_trainer()) {
    LocalTensor narrow = local(kNorm);
    narrow.spec.dtype = DType::bfloat16;
    peer.want(narrow, {}, true);
    LocalTensor wide = local(kPlain);
    wide.spec.dtype = DType::float32;
    peer.want(wide);
    peer.rollout->parameters.erase(peer.rollout->parameters.begin() + 3);  // the other norm
  }
  peer.connect();
  expect_caught(4, flip_a_bit, on_last("norm"));
  const auto flip_the_least_bit = [](const auto& tensor) {
    tensor.view(at::kInt)[0][0].bitwise_xor_(1);
  };
  expect_caught(5, flip_the_least_bit, on_last("plain"));
  peer.update(2, {{"plain", "square", "lossy"}});
  EXPECT_THAT([&] { peer.check(); }, throws<MismatchError>("differ from the trainer: norm"));
}

TEST_F(Check, SaysSoIfALossyParameterHasNothingToBeComparedWith) {
  if (peer.rollout) {
    peer.rollout->initial_version = 0;
  }
  peer.connect();
  EXPECT_THAT([&] { peer.check(); }, throws<PlanError>("lossy", "check() cannot verify"));
}

TEST_F(Check, AnEngineThatLeavesTakesNothingFromTheOthersRecords) {
  peer.connect();
  peer.update(1);
  if (stays_when_the_last_leaves()) {
    peer.check();
  }
}

TEST_F(Check, AnEngineThatCutALossyParameterOtherwiseLeavesNoFalseMismatch) {
  if (is_last()) {
    peer.want(local(kLossy, rows(kLossy, 0, 4)));
  }
  peer.connect();
  peer.update(1);
  peer.check();
  if (stays_when_the_last_leaves()) {
    EXPECT_THAT([&] { peer.check(); }, throws<PlanError>("lossy on rank 2", "joined or left"));
    peer.update(1, {{"lossy"}});
    peer.check();
  }
}

TEST_F(Check, CatchesReplicasThatSkippedTheirGather) {
  // Each replica's optimizer has stepped only its own half of the norm.
  bool gathers = true;
  if (is_trainer()) {
    peer.trainer->source_ready = [&](Version version) {
      if (gathers) {
        peer.write_sources(version);
      }
    };
  }
  const auto step = [&](Version version) {
    if (!is_trainer()) {
      return peer.update(version);
    }
    const Box own = rows(kNorm, rank(), 2);
    narrowed(shards.back(), own).copy_(values(kNorm, own, version));
    return peer.broadcaster->update(version);
  };
  peer.connect();
  step(1);
  EXPECT_TRUE(peer.holds(1));
  peer.check();

  gathers = false;
  step(2);
  EXPECT_THAT([&] { peer.check(); },
              throws<MismatchError>("replicas disagree: norm[0:16] (on ranks 0 and 1)"));
}

TEST_F(Check, TrainersThatDoDifferentThingsAreRefused) {
  peer.connect();
  peer.update(1);
  EXPECT_THAT([&] { rank() == 1 ? peer.check() : void(peer.update(2)); },
              throws<PlanError>("rank 0 sends version 2 but rank 1 calls check()"));
}

TEST_F(Check, AnUpdateThatChangesNothingIsReported) {
  peer.connect();
  EXPECT_TRUE(peer.update(1).changed);
  const auto again = [&] { return is_trainer() ? peer.broadcaster->update(2) : peer.update(2); };
  EXPECT_FALSE(again().changed);
  if (rank() == 1) {
    modify(shards.front(), flip_a_bit);
  }
  EXPECT_TRUE(again().changed);
}

}  // namespace
}  // namespace weightcast::test
