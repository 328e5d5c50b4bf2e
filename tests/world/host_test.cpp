// What becomes of the others when the process that hosts the store exits, dies or freezes.
#include <ATen/ops/full.h>
#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <csignal>

#include "base/failure.hpp"
#include "weightcast/broadcaster.hpp"
#include "world/ranks.hpp"

namespace weightcast::world {
namespace {

/// A run of host.cpp.
class Host {
 public:
  explicit Host(std::string mode) {
    std::array<int, 2> input{};
    std::array<int, 2> output{};
    EXPECT_EQ(pipe2(input.data(), O_CLOEXEC) | pipe2(output.data(), O_CLOEXEC), 0);
    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_adddup2(&actions, input[0], STDIN_FILENO);
    posix_spawn_file_actions_adddup2(&actions, output[1], STDOUT_FILENO);
    std::string program = HOST_PROGRAM;
    std::array<char*, 3> arguments = {program.data(), mode.data(), nullptr};
    if (posix_spawn(&process_, program.c_str(), &actions, nullptr, arguments.data(), environ) !=
        0) {
      throw std::runtime_error("cannot start " + program);
    }
    posix_spawn_file_actions_destroy(&actions);
    close(input[0]);  // the other end stays open, so that the host ends if this process does
    close(output[1]);

    std::array<char, 16> port{};
    EXPECT_GT(read(output[0], port.data(), port.size() - 1), 0);
    close(output[0]);
    store = connect_store("127.0.0.1", std::stoi(port.data()), patient());
  }
  Host(const Host&) = delete;
  Host& operator=(const Host&) = delete;
  ~Host() { kill(); }

  void freeze() const {
    ::kill(process_, SIGSTOP);
    waitpid(process_, nullptr, WUNTRACED);
  }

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
    if (GetParam() == "exit") {  // with no farewell
      EXPECT_THAT([&] { rollout.receive(); }, throws<RankError>("trainer rank 0 has left"));
    }
    EXPECT_FALSE(rollout.receive());
  }
  EXPECT_EQ(testing::internal::GetCapturedStderr(), "");
}

INSTANTIATE_TEST_SUITE_P(Trainer, Leaving, testing::Values("return", "exit"),
                         [](const auto& mode) { return mode.param; });

TEST(DeadStore, IsAFailureOfTheChannel) {
  Host host("wait");
  const std::vector members = join_all(host.store, {trainer(0, 1, 1), engine(0)});
  host.kill();
  for (const Member& member : members) {
    const auto channel = member->open_channel();
    EXPECT_THAT([&] { next_message(*channel); }, throws<Failure>("the store failed"));
    EXPECT_THROW(channel->send(1 - member->rank(), {}), Failure);
  }
}

TEST(DeadStore, EndsTheWaitForAnotherTrainer) {
  for (const bool says_goodbye : {false, true}) {
    Host host("wait");
    std::vector members = join_all(host.store, {trainer(0, 1, 1), engine(0)}, elastic());
    if (says_goodbye) {
      members[0].reset();
    }
    const auto rejoin = [&] { return members[1]->door()->rejoin({}, [&] { host.kill(); }); };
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
    if (is_alive && host.store->getNumKeys() > 0) {  // the leader's notice is up
      host.kill();
      is_alive = false;
    }
  };
  EXPECT_THAT([&] { std::ignore = join_trainer(host.store, TrainerSeat(), options); },
              throws<TransportError>("trainer rank 0 could not join", "the store failed"));
}

// Each of these would hang if a call waited for the store.

TEST(FrozenStore, HoldsUpNoCall) {
  Host host("wait");
  std::vector members = join_all(host.store, {trainer(0, 1, 1), engine(0)});
  host.freeze();
  const auto use = [](Member member) {
    const auto channel = member->open_channel();
    channel->send(1 - member->rank(), Bytes(64 << 20));
    channel->send(member->rank(), encode(7));
    EXPECT_EQ(next_message(*channel).bytes, encode(7));

    const auto connector = member->host_connector({0, 1});
    const auto connection = connector->connect(connector->make_unique_id());
    EXPECT_EQ(connection->poll(), 0);
    connection->abort(nullptr);
    EXPECT_FALSE(channel->flushed());
    member.reset();
  };
  const std::jthread follower(use, std::move(members[1]));
  use(std::move(members[0]));
}

TEST(FrozenStore, LetsTheWaitToJoinTimeOut) {
  const Host host("wait");
  host.freeze();
  for (auto& started :
       start_all(host.store, {trainer(0, 1, 1), engine(0)}, {.join_timeout = 200ms})) {
    EXPECT_THROW(started.get(), LostRankError);
  }
}

}  // namespace
}  // namespace weightcast::world
