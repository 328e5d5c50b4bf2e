// What becomes of the others when the trainer or the store's host exits, dies or freezes.
#include <ATen/ops/full.h>
#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <csignal>

#include "base/failure.hpp"
#include "rendezvous/ranks.hpp"
#include "weightcast/broadcaster.hpp"

namespace weightcast::test {
namespace {

/// A run of host.cpp.
class Host {
 public:
  /// With a `port`, it uses that store and hosts none.
  explicit Host(std::string mode, std::string port = {}) {
    std::array<int, 2> input{};
    std::array<int, 2> output{};
    EXPECT_EQ(pipe2(input.data(), O_CLOEXEC) | pipe2(output.data(), O_CLOEXEC), 0);
    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_adddup2(&actions, input[0], STDIN_FILENO);
    posix_spawn_file_actions_adddup2(&actions, output[1], STDOUT_FILENO);
    std::string program = HOST_PROGRAM;
    std::array<char*, 4> arguments = {program.data(), mode.data(),
                                      port.empty() ? nullptr : port.data(), nullptr};
    if (posix_spawn(&process_, program.c_str(), &actions, nullptr, arguments.data(), environ) !=
        0) {
      throw std::runtime_error("cannot start " + program);
    }
    posix_spawn_file_actions_destroy(&actions);
    close(input[0]);  // the other end stays open, so that the host ends if this process does
    close(output[1]);

    if (std::array<char, 16> line{}; port.empty()) {
      EXPECT_GT(read(output[0], line.data(), line.size() - 1), 0);
      store = connect_store("127.0.0.1", std::stoi(line.data()), patient());
    }
    close(output[0]);
  }
  Host(const Host&) = delete;
  Host& operator=(const Host&) = delete;
  ~Host() { kill(); }

  void freeze() const {
    ::kill(process_, SIGSTOP);
    await_stop();
  }
  void await_stop() const { waitpid(process_, nullptr, WUNTRACED); }
  void thaw() const { ::kill(process_, SIGCONT); }

  void kill() {
    if (process_ != 0) {
      ::kill(process_, SIGKILL);
      waitpid(std::exchange(process_, 0), nullptr, 0);
    }
  }

  [[nodiscard]] bool exits_well() {
    int status = -1;
    if (eventually([&] { return waitpid(process_, &status, WNOHANG) == process_; })) {
      process_ = 0;
    }
    return status == 0;
  }

  Store store;

 private:
  pid_t process_ = 0;
};

class Leaving : public testing::TestWithParam<std::string> {};

TEST_P(Leaving, AnEngineGetsEveryVersionAndEndsQuietly) {
  testing::internal::CaptureStderr();
  {
    Host host(GetParam());
    const at::Tensor weight = at::full({1000}, 0.0);
    Broadcaster rollout(
        join_engine(host.store, EngineSeat(), patient()),
        Rollout{.parameters = {Parameter::from_shards("weight", {Shard::whole("weight", weight)})}},
        {.share_rings = false});
    EXPECT_EQ(rollout.transport(), Transport::torch);
    for (const Version version : {1, 2}) {
      EXPECT_EQ(rollout.receive().value_or(Report()).version, version);
      EXPECT_TRUE(weight.equal(at::full({1000}, static_cast<double>(version))));
    }
    EXPECT_TRUE(host.exits_well());
    if (GetParam() == "exit") {
      EXPECT_THAT([&] { rollout.receive(); }, throws<LostRankError>("rank 0", "has died"));
    }
    EXPECT_FALSE(rollout.receive());
  }
  EXPECT_EQ(testing::internal::GetCapturedStderr(), "");
}

INSTANTIATE_TEST_SUITE_P(Trainer, Leaving, testing::Values("return", "exit"),
                         [](const auto& mode) { return mode.param; });

/// An engine whose elastic trainer is another process, which has stopped itself.
class StoppedTrainer : public testing::Test {
 protected:
  void stop_in(const std::string& mode) {
    old_.emplace(mode, text(hosted_.port));
    Rollout rollout;
    for (const Shard& shard : shards(0)) {
      rollout.parameters.push_back(Parameter::from_shards(shard.name, {shard}));
    }
    weight_ = rollout.parameters.back().runtime.front();
    engine_.emplace(join_engine(hosted_.store, EngineSeat(), patient()), rollout, options_);
    service_ = engine_->serve();
    old_->await_stop();
  }

  void expect_a_new_trainer_takes_over() {
    new_.emplace(join_trainer(hosted_.store, TrainerSeat(), elastic()),
                 Trainer{.shards = shards(7)}, options_);
    new_->update(7);
    EXPECT_TRUE(serves(7));
  }

  void expect_the_old_trainer_fails_when_it_thaws() {
    old_->thaw();
    EXPECT_TRUE(old_->exits_well());
    EXPECT_TRUE(serves(7));
    EXPECT_EQ(new_->update(8).engines, 1);
  }

  [[nodiscard]] bool serves(Version version) const {
    const std::optional<Gate::Step> step = engine_->gate().try_enter();
    return step && step->version() == version && weight_.equal(shards(version).back().view);
  }

  static std::vector<Shard> shards(Version version) {
    const auto shard = [&](const char* name) {
      return Shard::whole(name, at::full({1000}, static_cast<double>(version)));
    };
    return {shard("first"), shard("second"), shard("third")};
  }

  Options options_{.share_rings = false, .max_open_bytes = 1};
  HostedStore hosted_ = host_store();
  std::optional<Host> old_;
  std::optional<Broadcaster> new_;
  at::Tensor weight_;
  std::optional<Broadcaster> engine_;
  std::jthread service_;
};

// https://github.com/huggingface/trl/issues/3408
TEST_F(StoppedTrainer, IsReplacedWhileIdle) {
  stop_in("idle");
  EXPECT_TRUE(serves(1));
  expect_a_new_trainer_takes_over();
  expect_the_old_trainer_fails_when_it_thaws();
}

TEST_F(StoppedTrainer, IsReplacedInMidTransfer) {
  stop_in("transfer");
  EXPECT_FALSE(serves(1));
  expect_a_new_trainer_takes_over();
  expect_the_old_trainer_fails_when_it_thaws();
}

TEST_F(StoppedTrainer, IsKilledInMidTransferAndRestarted) {
  stop_in("transfer");
  old_->kill();
  expect_a_new_trainer_takes_over();
}

// The engine last read the record long before, and must not take its changes for signs of life.
TEST(KilledRankZero, LeavesThoseWhoAppliedWaitingForTheNext) {
  const HostedStore hosted = host_store();
  Host first("idle", text(hosted.port));
  await_record(hosted.store);
  std::future<Joined> waiting = start(hosted.store, engine(0, 0, 2));
  ASSERT_TRUE(eventually([&] { return await_record(hosted.store).rewrites > 6; }));
  first.kill();
  EXPECT_EQ(waiting.wait_for(500ms), std::future_status::timeout);
  const std::vector others = join_all(hosted.store, {trainer(0, 1, 1), engine(0, 1, 2)});
  EXPECT_EQ(waiting.get()->rank(), 1);
}

/// A World that has formed has no more need of the store.
void expect_an_update_works(const std::vector<Joined>& members) {
  const Shard received = Shard::whole("weight", at::full({1000}, 0.0));
  const Shard sent = Shard::whole("weight", at::full({1000}, 1.0));
  const std::jthread training(
      [&] { Broadcaster(World(members[0]), Trainer{.shards = {sent}}).update(1); });
  Broadcaster(World(members[1]),
              Rollout{.parameters = {Parameter::from_shards("weight", {received})}})
      .receive();
  EXPECT_TRUE(received.view.equal(sent.view));
}

TEST(DeadStore, StopsNoUpdate) {
  Host host("wait");
  const std::vector members = join_all(host.store, {trainer(0, 1, 1), engine(0)});
  host.kill();
  expect_an_update_works(members);
}

TEST(DeadStore, EndsTheWaitForAnotherTrainer) {
  for (const bool says_goodbye : {false, true}) {
    Host host("wait");
    std::vector members = join_all(host.store, {trainer(0, 1, 1), engine(0)}, elastic());
    if (says_goodbye) {
      members[0].reset();
    }
    const auto rejoin = [&] { return members[1]->rejoin({}, [&] { host.kill(); }); };
    if (says_goodbye) {
      EXPECT_FALSE(rejoin());
    } else {
      EXPECT_THAT(rejoin, throws<TransportError>("another trainer", "the store failed"));
    }
  }
}

TEST(DeadStore, EndsTheWaitToJoin) {
  Host host("wait");
  StoreOptions options = patient();
  options.on_wait = [&, is_alive = true]() mutable {
    if (is_alive && host.store->getNumKeys() > 0) {  // rank 0 has written its record
      host.kill();
      is_alive = false;
    }
  };
  EXPECT_THAT([&] { std::ignore = join_trainer(host.store, TrainerSeat(), options); },
              throws<TransportError>("trainer rank 0 could not join", "the store failed"));
}

// Each of these would hang if a call waited for the store.

TEST(FrozenStore, HoldsUpNeitherAnUpdateNorClosing) {
  const Host host("wait");
  const std::vector members = join_all(host.store, {trainer(0, 1, 1), engine(0)}, elastic());
  host.freeze();
  std::this_thread::sleep_for(2 * membership::kRecordInterval);  // rank 0 is now in a call to it
  expect_an_update_works(members);
}

TEST(FrozenStore, LetsTheWaitToJoinTimeOut) {
  const Host host("wait");
  host.freeze();
  for (auto& started : start_all(host.store, {trainer(0, 1, 1), engine(0)}, within(200ms))) {
    EXPECT_THROW(started.get(), LostRankError);
  }
}

}  // namespace
}  // namespace weightcast::test
