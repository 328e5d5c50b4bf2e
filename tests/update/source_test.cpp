// Trainers whose tensors come and go. Ranks 0 and 1 are the trainer.
#include <gtest/gtest.h>
#include <mpi.h>

#include <stdexcept>

#include "base/text.hpp"
#include "base/throws.hpp"
#include "update/peer.hpp"

namespace weightcast::test {
namespace {

bool is_source() { return rank() < 2; }

class Getters : public testing::Test {
 protected:
  Getters() {
    if (is_source()) {
      peer.trainer = {.get_shards = [this] { return shards_of(half, data); }};
    } else {
      peer.want(local(tensor));
    }
    peer.connect();
  }

  TensorSpec tensor{"w", DType::bfloat16, {8, 6}};
  LocalTensor half = local(tensor, Box{{4 * (rank() % 2), 0}, {4, 6}});
  at::Tensor data = poisoned({4, 6}, DType::bfloat16).to(at::kMeta);  // only its shape counts
  Peer peer;
};

TEST_F(Getters, ReboundTensorsAreFollowedAndNoneIsKept) {
  for (const Version version : {1, 2}) {
    data = cold_load(half, version);
    peer.update(version);
    peer.check();
    EXPECT_TRUE(peer.holds(version));
    EXPECT_EQ(data.storage().use_count(), 1);
  }
}

TEST_F(Getters, OtherShardsThanAtFirstAreRefusedWithNothingTouched) {
  data = cold_load(half, 1);
  peer.update(1);
  if (rank() == 1) {
    half.parts[0].box.offset[0] = 0;
  }
  EXPECT_THAT([&] { peer.update(2); }, throws<HookError>("rank 1", "w[0:4, 0:6]", "w[4:8, 0:6]"));
  EXPECT_TRUE(is_source() || peer.broadcaster->gate().version() == 1);
}

/// Both trainer ranks give every tensor, after a collective, and in one buffer that they reuse.
class Streaming : public testing::Test {
 protected:
  static constexpr int kItems = 12;
  static constexpr std::int64_t kItemBytes = 4096;

  Streaming() {
    MPI_Comm_split(MPI_COMM_WORLD, is_source() ? 0 : 1, 0, &trainers_);
    peer.options.bucket_bytes = 1000;
    peer.options.max_open_bytes = 3 * kItemBytes;
    for (int item = 0; item < kItems; ++item) {
      specs.push_back({text("w", item), DType::float32, {4, kItemBytes / 16}});
    }
    if (is_source()) {
      peer.trainer = {.stream = Stream{.open = [this] { return reader(); }}};
    }
    for (auto spec = specs.rbegin(); !is_source() && spec != specs.rend(); ++spec) {
      peer.want_reversed(local(*spec))->before_post_process = [this] { before_post_process(); };
    }
  }
  ~Streaming() override { MPI_Comm_free(&trainers_); }

  void update(Version version, const std::optional<std::vector<std::string>>& only = {}) {
    version_ = version;
    peer.update(version, only);
  }

  std::vector<TensorSpec> specs;
  std::function<void(int, Stream::Item&)> tamper = [](int, Stream::Item&) {};
  std::function<void()> before_post_process = [] {};
  int finished = 0;  // readings
  Peer peer;

 private:
  Stream::Reader reader() {
    return [this, item = 0, thread = std::this_thread::get_id()]() mutable {
      EXPECT_EQ(thread, caller_);
      MPI_Barrier(trainers_);
      std::optional<Stream::Item> result;
      if (item == std::ssize(specs)) {
        ++finished;
        return result;
      }
      buffer_.copy_(cold_load(local(specs[item]), version_));
      result.emplace(specs[item].name, buffer_);
      tamper(item++, *result);
      return result;
    };
  }

  MPI_Comm trainers_ = MPI_COMM_NULL;
  std::thread::id caller_ = std::this_thread::get_id();
  Version version_ = 0;
  at::Tensor buffer_ = poisoned({4, kItemBytes / 16}, DType::float32);
};

TEST_F(Streaming, TheManifestIsLearntAndEveryReadingGoesToTheEnd) {
  peer.connect();
  update(1);
  EXPECT_TRUE(peer.holds(1));
  peer.check();
  update(2, {{"w1"}});
  EXPECT_TRUE(peer.holds([](const Part& part) { return part.tensor.name == "w1" ? 2 : 1; }));
  EXPECT_THAT([&] { peer.check(); }, throws<MismatchError>("w11 (on rank 2)"));
  EXPECT_EQ(finished, is_source() ? 5 : 0);
}

TEST_F(Streaming, ADeclaredManifestSparesTheFirstPass) {
  peer.options.share_rings = true;
  if (is_source()) {
    peer.trainer->stream->manifest = specs;
  }
  peer.connect();
  EXPECT_EQ(finished, 0);
  update(1);
  EXPECT_TRUE(peer.holds(1));
}

TEST_F(Streaming, ItIsReadNoFurtherAheadThanAWave) {
  peer.connect();
  std::vector<std::size_t> transfers;  // that had been posted when each item was read
  tamper = [&](int, Stream::Item&) { transfers.push_back(peer.tap->transfers); };
  update(1);
  for (int item = 1; is_source() && peer.options.transport != Transport::nccl && item < kItems;
       ++item) {
    EXPECT_EQ(transfers[item] > transfers[item - 1], item % 3 == 0) << "at item " << item;
  }
  EXPECT_TRUE(peer.holds(1));
}

TEST_F(Streaming, OneThatDepartsFromItsManifestFailsTheUpdateAndIsStillDrained) {
  peer.connect();
  const auto expect_refusal = [&](const char* words) {
    const int before = finished;
    EXPECT_THAT([&] { update(1); }, throws<HookError>(words));
    EXPECT_EQ(finished - before, is_source() ? 1 : 0);
    EXPECT_TRUE(is_source() || !peer.broadcaster->gate().try_enter());
  };
  tamper = [](int item, Stream::Item& it) { it.first += item == 5 && rank() == 1 ? "!" : ""; };
  expect_refusal("it gave w5! where its manifest has w5");
  tamper = [](int item, Stream::Item& it) { it.second = item == 7 ? it.second.t() : it.second; };
  expect_refusal("w7 should be float32[4, 256] but is float32[256, 4]");
  tamper = [](int, Stream::Item&) {};
  specs.push_back({"extra", DType::float32, specs.front().shape});
  expect_refusal("gave extra after the end");
  specs.resize(kItems - 1);
  expect_refusal("it ended where its manifest has w11");
  specs.push_back({"w11", DType::float32, specs.front().shape});
  update(2);
  EXPECT_TRUE(peer.holds(2));
}

TEST_F(Streaming, AnEnginesFailureLeavesNoTrainerRankInACollective) {
  peer.connect();
  before_post_process = [] { throw std::runtime_error("no room"); };
  EXPECT_THAT([&] { update(1); }, throws<HookError>("no room"));
  EXPECT_EQ(finished, is_source() ? 2 : 0);
}

TEST_F(Streaming, NorDoesOneRanksSlowOrFailedItem) {
  peer.options.timeout = std::chrono::seconds(1);
  peer.connect();
  tamper = [](int item, Stream::Item& /*unused*/) {
    std::this_thread::sleep_for(std::chrono::seconds(item == 4 && rank() == 1 ? 2 : 0));
  };
  EXPECT_THAT([&] { update(1); }, throws<LostRankError>("made no progress"));
  barrier();
  tamper = [](int item, Stream::Item& /*unused*/) {
    if (item == 4 && rank() == 1) {
      throw std::runtime_error("no room");
    }
  };
  EXPECT_THAT([&] { update(1); }, throws<HookError>("no room"));
  EXPECT_EQ(finished, is_source() ? 3 : 0);
}

TEST_F(Streaming, ANameThatComesTwiceIsRefused) {
  specs[3].name = "w0";
  EXPECT_THAT([&] { peer.connect(); }, throws<UsageError>("the stream has w0 twice"));
}

TEST(Learning, ARolloutLearnsWhatIsOfferedAndNotIgnored) {
  const std::vector<TensorSpec> specs = {{"a", DType::float16, {3}}, {"b", DType::int64, {2, 2}}};
  Peer peer;
  std::vector<Parameter> learnt;
  if (is_source()) {
    peer.offer(local(specs[rank()]));
    peer.offer(local({"value_head", DType::float32, {1}}));
    peer.trainer->ignore = {"value_*"};
  } else {
    peer.rollout = {.get_parameters = [&](const std::vector<TensorSpec>& offered) {
      EXPECT_EQ(offered, specs);
      for (const TensorSpec& spec : offered) {
        learnt.push_back(Parameter::allocate({local(spec)}, plain_layout(), at::kCPU));
      }
      return learnt;
    }};
  }
  peer.connect();
  peer.update(1);
  EXPECT_EQ(learnt.size(), is_source() ? 0 : 2);
  for (const Parameter& parameter : learnt) {
    EXPECT_TRUE(same_bytes(parameter.runtime[0], cold_load(parameter.canonical[0], 1)));
  }
}

}  // namespace
}  // namespace weightcast::test
