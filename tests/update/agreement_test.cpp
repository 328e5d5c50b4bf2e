// Ranks that describe the job differently get one plan, or one error before any byte moves.
#include <gtest/gtest.h>

#include <thread>

#include "base/text.hpp"
#include "base/throws.hpp"
#include "plan/cluster.hpp"
#include "update/peer.hpp"

namespace weightcast::test {
namespace {

using namespace std::chrono_literals;

const TensorSpec kWeight{"weight", DType::bfloat16, {16, 8}};
const TensorSpec kBias{"router.bias", DType::float32, {8}};

/// Ranks 0 and 1 are trainers, each with half of the weight.
class Agreement : public testing::Test {
 protected:
  Agreement() {
    memory = is_trainer() ? peer.offer(local(kWeight, rows(kWeight, rank(), 2)))
                          : peer.want(local(kWeight));
  }

  static bool is_trainer() { return rank() < 2; }

  template <typename ErrorType>
  void expect_refusal(const auto&... words) {
    EXPECT_THAT([&] { peer.connect(); }, throws<ErrorType>(words...));
    EXPECT_TRUE(same_bytes(memory, poisoned(memory.sizes(), kWeight.dtype)));
    EXPECT_EQ(peer.tap->transfers, 0);
  }

  Peer peer;
  at::Tensor memory;
};

TEST_F(Agreement, DifferingBucketSizesAreRefused) {
  peer.options.bucket_bytes = is_trainer() ? 4096 : 8192;
  expect_refusal<PlanError>("rank 0 has a bucket size of 4096", "rank 2 has a bucket size of 8192");
}

TEST_F(Agreement, DifferingBuildsAreRefused) {
  if (rank() == 2) {
    peer.tap->build = 0x63;
  }
  expect_refusal<PlanError>("rank 0 runs build", "rank 2 runs build", "build 00000063");
}

TEST_F(Agreement, OneRanksBadArgumentIsEverybodysError) {
  if (rank() == 2) {
    peer.rollout->parameters[0].runtime[0] = memory.t();
  }
  expect_refusal<UsageError>("rank 2", "weight should be bfloat16[16, 8] but is bfloat16[8, 16]");
  peer.options.ring_slots = rank() == 1 ? 1 : 8;
  expect_refusal<UsageError>("rank 1", "ring size is 1");
}

TEST_F(Agreement, AFailureIsReportedAndNotTheTimeoutsThatItCauses) {
  peer.options.transport = has_gpu() ? Transport::mpi : peer.options.transport;
  peer.tap->breaks_connection = rank() == 3;
  expect_refusal<TransportError>("rank 3 failed while connecting: out of memory");
}

TEST_F(Agreement, AShardPassedOffAsAReplicaIsRefused) {
  if (is_trainer()) {
    peer.trainer->shards = {Shard::whole("weight", memory)};
  }
  expect_refusal<PlanError>("weight has shape [16, 8] on rank 2 but [8, 8] on rank 0");
}

TEST_F(Agreement, APrefixOnEveryNameShowsFromBothSides) {
  if (is_trainer()) {
    peer.trainer->shards[0].name = "module.weight";
  }
  expect_refusal<PlanError>("no trainer rank holds: weight", "no engine wants: module.weight");
}

TEST_F(Agreement, ABufferThatNobodySendsMustBeFrozen) {
  if (!is_trainer()) {
    peer.want(local(kBias), cold_load(local(kBias), 0));
  }
  expect_refusal<PlanError>("no trainer rank holds: router.bias", "frozen");
  if (!is_trainer()) {
    peer.rollout->frozen = {"*.bias"};
  }
  peer.connect();
  peer.update(1);
  EXPECT_TRUE(peer.holds([](const Part& part) { return part.tensor == kBias ? 0 : 1; }));
}

TEST_F(Agreement, AWeightAndItsScaleTravelTogetherOrNotAtAll) {
  const LocalTensor codes = local({"w", DType::float8_e4m3fn, {256, 256}});
  const LocalTensor scale = local({"w_scale_inv", DType::float32, {2, 2}});
  const Tensors runtime{poisoned({256, 256}, DType::float8_e4m3fn),
                        poisoned({2, 2}, DType::float32)};
  if (rank() == 0) {
    peer.offer(codes);
  } else if (!is_trainer()) {
    peer.rollout->parameters.push_back(
        {"w", {codes, scale}, runtime, std::make_shared<Reversed>()});
  }
  expect_refusal<PlanError>("no trainer rank holds: w_scale_inv");

  if (rank() == 1) {
    peer.offer(scale);
  }
  for (const int bucket_bytes : {4096, 65536, 1 << 20}) {
    peer.options.bucket_bytes = bucket_bytes;
    peer.connect();
    peer.update(bucket_bytes);
    EXPECT_THAT([&] { peer.update(1, {{"w"}}); }, throws<PlanError>("cannot be inverted", ": w "));
    if (!is_trainer()) {
      EXPECT_TRUE(same_bytes(runtime[0], Reversed::form(cold_load(codes, bucket_bytes))));
      EXPECT_TRUE(same_bytes(runtime[1], Reversed::form(cold_load(scale, bucket_bytes))));
    }
  }
}

TEST_F(Agreement, TrainersThatSendDifferentVersionsAreRefused) {
  peer.connect();
  peer.update(1);
  EXPECT_THAT([&] { peer.update(rank() == 1 ? 3 : 2); },
              throws<PlanError>("rank 0 sends version 2 but rank 1 sends version 3"));
  EXPECT_TRUE(peer.holds(1));
}

TEST_F(Agreement, AnOffloadedSourceIsRefusedAndAReallocatedOneIsFollowed) {
  peer.connect();
  peer.update(1);
  const c10::Storage& storage = memory.storage();
  const std::size_t bytes = storage.nbytes();
  at::DataPtr old_memory;  // kept, so that the new address differs
  if (rank() == 1) {
    old_memory = storage.set_data_ptr({nullptr, at::kCPU});
    storage.set_nbytes(0);
  }
  EXPECT_THAT([&] { is_trainer() ? peer.broadcaster->update(2) : peer.broadcaster->receive(); },
              throws<UsageError>("rank 1", "weight", "offloaded"));
  if (rank() == 1) {
    storage.set_data_ptr_noswap(storage.allocator()->allocate(bytes));
    storage.set_nbytes(bytes);
  }
  peer.update(3);
  EXPECT_TRUE(peer.holds(3));
}

TEST_F(Agreement, ALayoutThatMovesItsRuntimeTensorIsCaught) {
  struct Rebinding final : Layout {
    void post_process(const Parameter& parameter, const Tensors& canonical) const override {
      parameter.runtime[0].set_(canonical[0]);
    }
  };
  if (rank() == 2) {
    peer.rollout->parameters[0].layout = std::make_shared<Rebinding>();
  }
  peer.connect();
  EXPECT_THAT([&] { peer.update(1); }, throws<HookError>("rank 2", "moved a runtime tensor"));
}

TEST(Sharding, PipelineStagesJoinInEitherOrderAndShareOneUpdate) {
  const std::array layers{TensorSpec{"layers.0", DType::bfloat16, {8, 8}},
                          TensorSpec{"layers.1", DType::bfloat16, {8, 8}}};
  for (const int late : {0, 1}) {
    Peer peer;
    for (int stage = 0; stage < 2; ++stage) {
      if (rank() == stage) {
        peer.offer(local(layers[stage]));
      } else if (rank() >= 2) {
        peer.want(local(layers[stage], rows(layers[stage], rank() % 2, 2)));
        peer.rollout->engine = rank() / 2;
      }
    }
    std::this_thread::sleep_for(rank() == late ? 100ms : 0ms);
    peer.connect();
    std::this_thread::sleep_for(rank() == late ? 100ms : 0ms);
    peer.update(1);
    EXPECT_TRUE(peer.holds(1));
  }
}

/// Keeps [expert, half, row, column] with its halves' rows alternating, through a view alone.
class Interleaved final : public Layout {
 public:
  bool in_place() const override { return true; }
  std::vector<TensorSpec> runtime_specs(const std::vector<LocalTensor>& canonical) const override {
    const TensorSpec& spec = canonical[0].spec;
    return {{spec.name, spec.dtype, {spec.shape[0], 2 * spec.shape[2], spec.shape[3]}}};
  }
  Tensors restore(const Parameter& parameter, Overwrite /*overwrite*/) const override {
    return {parameter.runtime[0].unflatten(1, {-1, 2}).transpose(1, 2)};
  }
  void post_process(const Parameter& /*parameter*/, const Tensors& /*canonical*/) const override {}
};

TEST(Sharding, GateAndUpLandInEachEnginesOrderAndSquareMatricesAreTransposed) {
  const auto matrix = [](int expert, const char* name) {
    return TensorSpec{text("experts.", expert, ".", name), DType::bfloat16, {8, 8}};
  };
  const auto stack = [&](const std::vector<const char*>& names) {
    LocalTensor stacked{{names[0], DType::bfloat16, {2, std::ssize(names), 8, 8}}, {}};
    for (int expert = 0; expert < 2; ++expert) {
      for (int half = 0; half < std::ssize(names); ++half) {
        const TensorSpec tensor = matrix(expert, names[half]);
        stacked.parts.push_back({tensor, rows(tensor), {expert, half, 0, 0}});
      }
    }
    return stacked;
  };

  Peer peer;
  if (rank() < 2) {
    for (int expert = 0; expert < 2; ++expert) {
      const TensorSpec gate = matrix(expert, "gate");
      const TensorSpec up = matrix(expert, "up");
      peer.offer(fused({{gate, rows(gate, rank(), 2)}, {up, rows(up, rank(), 2)}}));
      peer.offer(local(matrix(expert, "down"), Box{{0, 4 * rank()}, {8, 4}}));
    }
  } else {
    peer.want(stack({"gate", "up"}));
    peer.want(stack({"up", "gate"}));
    peer.want(stack({"gate", "up"}), std::make_shared<Interleaved>(), [](const at::Tensor& halves) {
      const at::Tensor woven = poisoned({2, 16, 8}, DType::bfloat16);
      woven.slice(1, 0, 16, 2).copy_(halves.select(1, 0));
      woven.slice(1, 1, 16, 2).copy_(halves.select(1, 1));
      return woven;
    });
    peer.want_transposed(stack({"down"}));
  }
  peer.connect();
  for (const Version version : {1, 2, 1}) {
    peer.update(version);
    EXPECT_TRUE(peer.holds(version));
  }
}

TEST(Sharding, PostProcessingPrecedesTheVoteWhateverTheDtype) {
  for (const DType dtype : {DType::bfloat16, DType::float8_e4m3fn, DType::int32}) {
    Peer peer;
    const LocalTensor weight = local({"w", dtype, {8, 8}});
    if (rank() == 0) {
      peer.offer(weight);
    } else {
      peer.want_reversed(weight)->before_post_process = [] {
        if (rank() == 2) {
          std::this_thread::sleep_for(100ms);
          throw std::runtime_error("bad scale");
        }
      };
      peer.rollout->resume = [](Version) { ADD_FAILURE() << "it resumed"; };
    }
    peer.connect();
    EXPECT_THAT([&] { peer.update(1); }, throws<HookError>("rank 2", "bad scale"));
    EXPECT_TRUE(rank() == 0 || !peer.broadcaster->gate().try_enter());
  }
}

}  // namespace
}  // namespace weightcast::test
