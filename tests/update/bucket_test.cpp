// The edges of buckets and the order of streams, where other tools have gone wrong.
#include <c10/core/CPUAllocator.h>
#include <gtest/gtest.h>

#include <atomic>

#include "base/failure.hpp"
#include "base/text.hpp"
#include "base/throws.hpp"
#include "plan/cluster.hpp"
#include "support/gpu.hpp"
#include "update/peer.hpp"

namespace weightcast::test {
namespace {

using namespace std::chrono_literals;

/// Rank 0 offers each tensor, and all the others want it.
void share(Peer& peer, const std::vector<TensorSpec>& tensors, bool on_gpu = false) {
  for (const TensorSpec& tensor : tensors) {
    rank() == 0 ? peer.offer(local(tensor), {}, on_gpu) : peer.want(local(tensor), {}, on_gpu);
  }
}

Report connect_and_check(Peer& peer) {
  peer.connect();
  const Report report = peer.update(1);
  EXPECT_TRUE(peer.holds(1));
  return report;
}

TEST(Buckets, ATensorOrARowMayBeLargerThanABucket) {
  Peer peer;
  peer.options.bucket_bytes = 4096;
  share(peer, {{"embedding", DType::bfloat16, {1000, 64}},
               {"wide", DType::float32, {2, 3000}},
               {"exact", DType::uint8, {4096}}});
  const Report report = connect_and_check(peer);
  EXPECT_EQ(report.bytes_received_max, 128000 + 24000 + 4096);
  EXPECT_EQ(report.buckets, 39);
  EXPECT_LE(peer.tap->largest_transfer, 4096);
}

TEST(Buckets, MixedDtypesStayAlignedInEveryOrder) {
  const std::vector<TensorSpec> tensors{{"a", DType::float16, {3}},
                                        {"b", DType::float32, {2}},
                                        {"c", DType::float8_e4m3fn, {5}},
                                        {"d", DType::int64, {1}},
                                        {"e", DType::float32, {}}};
  // Each order gets its own names, so that one update carries all 120.
  std::vector<TensorSpec> sequence;
  std::array order{0, 1, 2, 3, 4};
  do {
    for (const int index : order) {
      sequence.push_back(tensors[index]);
      sequence.back().name += text(sequence.size());
    }
  } while (std::ranges::next_permutation(order).found);

  for (const int bucket_bytes : {37, 4096}) {
    Peer peer;
    peer.options.bucket_bytes = bucket_bytes;
    share(peer, sequence, true);
    connect_and_check(peer);
  }
}

TEST(Buckets, StridesAreFollowedOnBothSidesAndNeighboursAreLeftAlone) {
  const TensorSpec transposed{"transposed", DType::float32, {6, 4}};
  const TensorSpec stepped{"stepped", DType::float32, {4, 6}};
  const TensorSpec shifted{"shifted", DType::float32, {5}};
  const at::Tensor columns = to_device(poisoned({4, 12}, DType::float32));
  const at::Tensor line = to_device(poisoned({8}, DType::float32));
  Peer peer;
  for (const auto& [tensor, view] :
       {std::pair(transposed, to_device(poisoned({4, 6}, DType::float32)).t()),
        std::pair(stepped, columns.slice(1, 0, 12, 2)), std::pair(shifted, line.slice(0, 3))}) {
    rank() == 0 ? peer.offer(local(tensor), view, true) : peer.want(local(tensor), view, true);
  }
  connect_and_check(peer);
  EXPECT_TRUE(same_bytes(to_host(columns).slice(1, 1, 12, 2), poisoned({4, 6}, DType::float32)));
  EXPECT_TRUE(same_bytes(to_host(line).slice(0, 0, 3), poisoned({3}, DType::float32)));
}

TEST(Buckets, APieceThatARankWantsTwiceReachesBothPlaces) {
  const TensorSpec embedding{"embedding", DType::bfloat16, {40, 16}};
  Peer peer;
  share(peer, {embedding, {"between", DType::float32, {5}}}, true);
  if (rank() != 0) {
    share(peer, {embedding}, true);
  }
  EXPECT_EQ(connect_and_check(peer).bytes_received_max, 1280 + 20);
}

TEST(Buckets, IdleSendersAndEmptyTensorsFinishWithTheRest) {
  for (const Schedule schedule : {Schedule::relay, Schedule::broadcast}) {
    Peer peer;
    peer.options.schedule = schedule;
    if (rank() == 1) {
      peer.trainer.emplace();
    } else {
      share(peer, {{"a", DType::bfloat16, {4, 8}},
                   {"empty", DType::bfloat16, {0, 8}},
                   {"b", DType::bfloat16, {8}},
                   {"c", DType::bfloat16, {2, 8}}});
    }
    connect_and_check(peer);
    EXPECT_THROW(peer.update(2, {{"empty"}}), PlanError);
    EXPECT_TRUE(peer.serves(1));
  }
}

TEST(Buckets, FusedHalvesArePostProcessedTogetherWhereverTheEdgeFalls) {
  const TensorSpec q_a{"q_a", DType::bfloat16, {12, 16}};
  const TensorSpec kv_a{"kv_a", DType::bfloat16, {10, 16}};
  for (const int bucket_bytes : {32, 100, 384, 400, 704, 4096}) {
    for (const auto& [first, second] : {std::pair(q_a, kv_a), std::pair(kv_a, q_a)}) {
      Peer peer;
      peer.options.bucket_bytes = bucket_bytes;
      if (rank() == 0) {
        share(peer, {first, second});
      } else {
        peer.want_reversed(fused({{second, rows(second)}, {first, rows(first)}}));
      }
      connect_and_check(peer);
    }
  }
}

TEST(Buckets, MessagesScaleWithBucketsAndNoUpdateCarriesAName) {
  std::vector<TensorSpec> tensors;
  tensors.reserve(48 * 128 * 3);
  for (int index = 0; index < 48 * 128 * 3; ++index) {
    tensors.push_back(
        {text("layers.", index / 384, ".experts.", index % 384), DType::bfloat16, {4, 4}});
  }
  Peer peer;
  peer.options.bucket_bytes = 64 << 10;
  share(peer, tensors);
  peer.connect();
  peer.tap->control_bytes = 0;
  EXPECT_EQ(peer.update(1).buckets, 9);
  EXPECT_LE(peer.tap->transfers, 2 * 9);
  EXPECT_LT(peer.tap->control_bytes, tensors.size());
  EXPECT_TRUE(peer.holds(1));
}

bool lies_in(std::span<const std::byte> bytes, const at::Tensor& tensor) {
  const auto* first = static_cast<const std::byte*>(tensor.data_ptr());
  return !std::less()(bytes.data(), first) && std::less()(bytes.data(), first + tensor.nbytes());
}

const TensorSpec kSixtyFourBuckets{"w", DType::float32, {64, 256}};

TEST(Buckets, TcpSendsFromATensorAndReceivesIntoOneUnlessItRelays) {
  Peer peer;
  peer.options.bucket_bytes = 1024;
  const LocalTensor whole = local(kSixtyFourBuckets);
  const at::Tensor memory = rank() == 0 ? peer.offer(whole) : peer.want(whole);
  int direct = 0;
  peer.tap->damages =
      peer.tap->damages_sent = [&](auto bytes) { direct += lies_in(bytes, memory); };
  connect_and_check(peer);
  peer.check();
  EXPECT_EQ(peer.tap->unchanging_sends, rank() == 0 ? direct : 0);
  if (peer.options.transport != Transport::torch || (rank() > 0 && !is_last())) {
    EXPECT_EQ(direct, 0);
  } else {
    EXPECT_GE(direct, 64 - (rank() == 0 ? 0 : peer.options.ring_slots));
  }
}

TEST(Buckets, ASourceThatChangesWhileTcpSendsItIsNeverServed) {
  for (const bool checksums : {true, false}) {
    Peer peer;
    peer.options.bucket_bytes = 1024;
    peer.options.checksums = checksums;
    const LocalTensor whole = local(kSixtyFourBuckets);
    const at::Tensor memory = rank() == 0 ? peer.offer(whole) : peer.want(whole);
    peer.connect();
    peer.tap->damages_sent = [&](std::span<std::byte> bytes) {
      bytes[0] ^= std::byte{lies_in(bytes, memory)};
    };
    if (checksums && peer.options.transport == Transport::torch) {
      EXPECT_THROW(peer.update(1), ChecksumError);
    } else {
      peer.update(1);
      EXPECT_TRUE(peer.serves(1));
    }
  }
}

TEST(Buckets, AFailureAmongReceivesIntoScratchLeavesTheNextUpdateWhole) {
  Peer peer;
  peer.options.bucket_bytes = 1024;
  const LocalTensor whole = local(kSixtyFourBuckets);
  rank() == 0 ? (void)peer.offer(whole) : (void)peer.want_reversed(whole);
  peer.connect();
  const auto fail_once = [next = 0](std::span<std::byte> /*bytes*/) mutable {
    if (is_last() && ++next == 20) {
      throw Failure("the link broke");
    }
  };
  if (!has_gpu()) {
    peer.tap->damages = fail_once;
    EXPECT_THAT([&] { peer.update(1); }, throws<TransportError>("the link broke"));
  }
  peer.update(2);
  EXPECT_TRUE(peer.serves(2));
}

/// Stands in for torch's host allocator while it lives, and notes the most that was held.
class CountingAllocator final : public c10::Allocator {
 public:
  CountingAllocator() {
    peak = held = 0;
    c10::SetCPUAllocator(this);
  }
  ~CountingAllocator() override { c10::SetCPUAllocator(c10::GetDefaultCPUAllocator()); }

  c10::DataPtr allocate(std::size_t bytes) override {
    auto* block = new std::vector<std::byte>(bytes, std::byte{0xFF});
    peak = std::max<std::size_t>(peak, held += bytes);
    return {block->data(), block, &release, at::kCPU};
  }
  void copy_data(void* to, const void* from, std::size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }

  static inline std::atomic<std::size_t> peak = 0;

 private:
  static void release(void* context) {
    const std::unique_ptr<std::vector<std::byte>> block(
        static_cast<std::vector<std::byte>*>(context));
    held -= block->size();
  }

  static inline std::atomic<std::size_t> held = 0;
};

/// The extra memory to send experts from EP4 to TP2, where each expert is a parameter or all are
/// one.
std::size_t peak_bytes(int experts, bool stacked_in_place) {
  const TensorSpec stack{"experts", DType::bfloat16, {experts, 128, 64}};
  Peer peer;
  peer.options.bucket_bytes = 8 << 10;
  peer.options.max_open_bytes = 64 << 10;
  const Box half{{0, 64 * (rank() % 2), 0}, {experts, 64, 64}};
  if (rank() < 4) {
    peer.offer(local(stack, rows(stack, rank(), 4)));
  } else if (stacked_in_place) {
    peer.want(local(stack, half));
  } else {
    for (int expert = 0; expert < experts; ++expert) {
      peer.want_transposed(local(stack, Box{{expert, half.offset[1], 0}, {1, 64, 64}}));
    }
  }
  if (peer.rollout) {
    peer.rollout->engine = 0;
  }
  peer.write_sources(1);
  {
    const CountingAllocator counting;
    peer.connect();
    peer.trainer ? peer.broadcaster->update(1) : peer.broadcaster->receive();
    peer.broadcaster.reset();
  }
  EXPECT_TRUE(peer.holds(1));
  return CountingAllocator::peak;
}

TEST(Buckets, ExtraMemoryStaysWithinItsBudgetHoweverManyExpertsThereAre) {
  for (const bool stacked_in_place : {true, false}) {
    const std::size_t peak = peak_bytes(64, stacked_in_place);
    EXPECT_LE(peak, 128 << 10);
    EXPECT_TRUE(peak > 0 || has_gpu());  // whose ring is not torch's
    EXPECT_EQ(peak_bytes(128, stacked_in_place), peak);
  }
}

TEST(Streams, PackingWaitsForTheWorkThatWritesTheWeights) {
  for (const bool on_gpu : {true, false}) {  // a stream also writes pinned host copies
    Peer peer;
    const LocalTensor w = local({"w", DType::float32, {1024}});
    if (rank() == 0) {
      const at::Tensor memory = peer.offer(w, {}, on_gpu);
      peer.trainer->source_ready = [&, memory](Version version) {
        if (on_gpu) {
          enqueue(200ms, [] {});
          memory.copy_(to_device(cold_load(w, version)));
        } else {
          enqueue(200ms, [&, version] { peer.write_sources(version); });
        }
      };
    } else {
      peer.want(w, {}, on_gpu);
    }
    peer.connect();
    on_new_stream([&] { rank() == 0 ? peer.broadcaster->update(1) : peer.broadcaster->receive(); });
    EXPECT_TRUE(peer.holds(1));
  }
}

/// In place, but its post-process only queues the work that makes the weights right.
class Deferred final : public Layout {
 public:
  bool in_place() const override { return true; }
  Tensors restore(const Parameter& parameter, Overwrite /*overwrite*/) const override {
    enqueue(100ms, [] {});  // holds up the copy that follows
    return parameter.runtime;
  }
  void post_process(const Parameter& parameter, const Tensors& /*canonical*/) const override {
    const TensorSpec& spec = parameter.canonical[0].spec;
    const at::Tensor landed = to_device(poisoned(spec.shape, spec.dtype));
    landed.copy_(parameter.runtime[0]);
    parameter.runtime[0].copy_(to_device(poisoned(spec.shape, spec.dtype)));
    enqueue(100ms, [] {});
    parameter.runtime[0].copy_(landed);
  }
};

TEST(Streams, NothingResumesWhileTheLastCopyIsStillQueued) {
  Peer peer;
  peer.options.bucket_bytes = 1024;
  peer.options.ring_slots = 2;
  share(peer, {{"a", DType::float32, {256}}, {"b", DType::float32, {256}}}, true);
  const LocalTensor last = local({"c", DType::float32, {256}});
  bool resumed = false;
  if (rank() == 0) {
    peer.offer(last);
  } else {
    peer.want(last, {}, true);
    peer.rollout->parameters.back().layout = std::make_shared<Deferred>();
    peer.rollout->resume = [&](Version version) { resumed = peer.holds(version); };
  }
  EXPECT_EQ(connect_and_check(peer).buckets, 3);
  EXPECT_EQ(resumed, rank() != 0);
}

}  // namespace
}  // namespace weightcast::test
