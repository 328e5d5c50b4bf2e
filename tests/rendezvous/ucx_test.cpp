// Elastic jobs over UCX. CTest runs these over shared memory, and again over TCP.
#include <ATen/ops/full.h>
#include <spawn.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <random>

#include "rendezvous/elastic_job.hpp"

namespace weightcast::test {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

class OverUcx : public RunningJob, public testing::WithParamInterface<Mode> {
 protected:
  OverUcx() {
    options_.transport = Transport::ucx;
    options_.mode = GetParam();
  }
};

TEST_P(OverUcx, EnginesJoinLeaveAndReleaseTheirBuffers) {
  start_job(2);
  EXPECT_EQ(first_engine_->ranks[0].broadcaster.transport(), Transport::ucx);
  const Footprint before = Footprint::now();
  {
    Engine late = arrive({.number = 1, .size = 3});
    EXPECT_THAT(update(2).joined, ElementsAre(1));
    EXPECT_TRUE(late.serves(2));
    trainers_->call(&Broadcaster::release);  // the engines keep their ends of the connection
    update(3);
    EXPECT_TRUE(late.serves(3));
    late.leave();
    EXPECT_EQ(update(4).engines, 1);
    EXPECT_EQ(first_engine_->errors() + late.errors(), "");
  }
  EXPECT_TRUE(returns_to(before));
}

INSTANTIATE_TEST_SUITE_P(Modes, OverUcx, testing::Values(Mode::in_place, Mode::staged));

/// Each bucket is two segments, and an update fills the ring twice.
constexpr std::int64_t kBucketBytes = 2 << 20;
constexpr std::int64_t kElements = 16 * kBucketBytes / sizeof(float);

Options options_for_losses() {
  return {.transport = Transport::ucx,
          .share_rings = false,
          .bucket_bytes = kBucketBytes,
          .timeout = 2s,
          .join_timeout = 20s,
          .min_engines = 1};
}

Broadcaster join_as_engine(const Store& store, int number, const Shard& shard,
                           const std::function<void()>& on_pause = {}) {
  Rollout rollout{.parameters = {Parameter::from_shards(shard.name, {shard})}};
  rollout.pause = on_pause;
  return {World(join(store, engine(number))), rollout, options_for_losses()};
}

/// The main function of an engine that sends itself a signal, that long after its second pause
/// has begun. If it is continued, it must learn that it was dropped.
int run_victim(int port, int signal, std::chrono::microseconds delay) {
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  std::jthread striking;
  int pauses = 0;
  const auto on_pause = [&] {
    if (++pauses == 2) {
      striking = std::jthread([=] {
        std::this_thread::sleep_for(delay);
        kill(getpid(), signal);
      });
    }
  };
  Broadcaster victim = join_as_engine(connect_store("127.0.0.1", port, patient()), 0,
                                      Shard::whole("w", at::full({kElements}, 0.0)), on_pause);
  try {
    while (victim.receive()) {
    }
  } catch (const Error&) {
    return EXIT_SUCCESS;
  }
  return EXIT_FAILURE;
}

/// Engine 0 is another process, and relays every bucket to engine 1.
class LostRelay : public testing::TestWithParam<int> {
 protected:
  ~LostRelay() override {
    if (victim_ != 0) {
      kill(victim_, SIGKILL);
      waitpid(victim_, nullptr, 0);
    }
  }

  void start_victim(int microseconds) {
    std::vector<std::string> words = {"/proc/self/exe", "victim", text(hosted_.port),
                                      text(GetParam()), text(microseconds)};
    std::vector<char*> arguments(words.size() + 1);
    std::ranges::transform(words, arguments.begin(), [](std::string& it) { return it.data(); });
    ASSERT_EQ(posix_spawn(&victim_, arguments[0], nullptr, nullptr, arguments.data(), environ), 0);
  }

  HostedStore hosted_ = host_store();
  pid_t victim_ = 0;
};

TEST_P(LostRelay, IsNamedAndTheOthersGoOn) {
  // The seed is 0 unless --gtest_shuffle is given, so --gtest_repeat can try many moments.
  std::minstd_rand random(testing::UnitTest::GetInstance()->random_seed() + 1);
  random.discard(3);
  start_victim(static_cast<int>(random() % 20'000));
  const Shard sent = Shard::whole("w", at::full({kElements}, 0.0));
  const Shard received = Shard::whole("w", at::full({kElements}, 0.0));
  auto joining = std::async([&] { return join_as_engine(hosted_.store, 1, received); });
  Broadcaster trainers(World(join(hosted_.store, trainer(0, 1, 2), elastic())),
                       Trainer{.shards = {sent}}, options_for_losses());
  Broadcaster survivor = joining.get();
  const std::jthread service = survivor.serve();

  Version version = 0;
  const auto update = [&] {
    sent.view.fill_(++version);
    const Report report = trainers.update(version);
    EXPECT_TRUE(received.view.equal(sent.view)) << "at version " << version;
    return report;
  };
  Report report = update();
  while (report.dropped.empty() && version < 100) {
    report = update();
  }
  ASSERT_EQ(report.dropped.size(), 1);
  EXPECT_EQ(report.dropped[0].engine, 0);
  EXPECT_THAT(report.dropped[0].reason, HasSubstr("rank 1 on"));
  EXPECT_EQ(update().engines, 1);

  if (GetParam() == SIGSTOP) {
    kill(victim_, SIGCONT);
    int status = -1;
    ASSERT_TRUE(eventually([&] { return update(), waitpid(victim_, &status, WNOHANG) > 0; }));
    victim_ = 0;
    EXPECT_EQ(status, 0);
  }
}

INSTANTIATE_TEST_SUITE_P(Signals, LostRelay, testing::Values(SIGKILL, SIGSTOP));

}  // namespace
}  // namespace weightcast::test

int main(int argc, char** argv) {
  const std::vector<std::string> words(argv, argv + argc);
  if (argc == 5 && words[1] == "victim") {
    return weightcast::test::run_victim(std::stoi(words[2]), std::stoi(words[3]),
                                        std::chrono::microseconds(std::stoi(words[4])));
  }
  testing::InitGoogleTest(&argc, argv);
  return RUN_ALL_TESTS();
}
