// Processes that do not belong to a running job, which must go on undisturbed.
#include <random>

#include "base/failure.hpp"
#include "commit/rank_protocol.hpp"
#include "control/tcp_endpoint.hpp"
#include "membership/rendezvous/messages.hpp"
#include "rendezvous/elastic_job.hpp"

namespace weightcast::test {
namespace {

using control::Socket;

Socket connect_and_send(const control::Address& address, const Bytes& bytes = {}) {
  Socket socket = Socket::reach(address).value();
  EXPECT_EQ(socket.send(bytes), bytes.size());
  return socket;
}

Bytes bytes_of(std::string_view words) {
  const auto bytes = std::as_bytes(std::span(words));
  return {bytes.begin(), bytes.end()};
}

/// Reads `count` bytes, or fewer if the peer closes the connection. It fails if neither happens.
std::string read_from(const Socket& socket, std::size_t count = 1000) {
  std::string heard;
  try {
    EXPECT_TRUE(eventually([&] {
      std::string part(count - heard.size(), '\0');
      heard += part.substr(0, socket.receive(std::as_writable_bytes(std::span(part))));
      return heard.size() == count;
    }));
  } catch (const RemoteFailure&) {
    return heard;
  }
  return heard;
}

/// Does a client's half of the handshake in `control/tcp_endpoint.hpp`.
Socket shake_hands(const LeaderRecord& leader, const std::string& secret) {
  const std::string nonce(sizeof(control::Tag), 'n');
  Socket socket = connect_and_send(leader.address, bytes_of(text(control::kGreeting, nonce)));
  const Bytes nonces =
      bytes_of(nonce + read_from(socket, 2 * nonce.size()).substr(0, nonce.size()));
  Bytes transcript = encode(leader.id);
  transcript.insert(transcript.end(), nonces.begin(), nonces.end());
  std::ignore = socket.send(control::Secret(secret).sign("client", transcript));
  return socket;
}

StoreOptions with_another_secret() {
  StoreOptions options = elastic();
  options.secret = "a guess";
  return options;
}

class BadInput : public RunningJob {
 protected:
  void SetUp() override { start_job(); }

  /// The job still updates its engine, and still admits a new one.
  void TearDown() override {
    const Engine late = arrive({.number = 9});
    const Report report = update(100);
    EXPECT_THAT(report.joined, testing::ElementsAre(9));
    EXPECT_THAT(report.dropped, testing::IsEmpty());
    EXPECT_TRUE(late.serves(100));
    EXPECT_EQ(first_engine_->errors(), "");
  }

  [[nodiscard]] LeaderRecord leader() const { return await_record(store_); }
};

TEST_F(BadInput, AnEngineOrATrainerWithAnotherSecretIsRefused) {
  for (auto& started :
       start_all(store_, {engine(0), trainer(0, 1, 1), trainer(1, 2, 1)}, with_another_secret())) {
    const std::shared_future<Joined> stranger = started.share();
    EXPECT_THAT([&] { stranger.get(); },
                throws<PlanError>("another secret", "`secret` argument", "WEIGHTCAST_SECRET"));
  }
}

TEST_F(BadInput, AProcessThatWasNotGivenTheSecretIsToldWhichItUsed) {
  const std::filesystem::path home = text(testing::TempDir(), "home", control::random_id());
  std::filesystem::create_directory(home);
  setenv("HOME", home.c_str(), 1);
  unsetenv("WEIGHTCAST_SECRET");
  EXPECT_THAT([&] { join(store_, engine(0), {.join_timeout = 20s}); },
              throws<PlanError>("another secret", (home / ".weightcast/secret").string()));
  std::filesystem::remove_all(home);
}

TEST_F(BadInput, AClientThatSkipsTheStoreStillNeedsTheSecret) {
  EXPECT_THAT(read_from(shake_hands(leader(), "a guess")),
              testing::HasSubstr("does not have the job's secret"));
}

TEST_F(BadInput, AnotherBuildIsRefused) {
  EXPECT_THAT(
      [&] { std::ignore = membership::store_backend(store_, {"host", engine(0)}, patient(), 99); },
      throws<PlanError>("build 00000063", "same release"));
}

TEST_F(BadInput, GarbageOnTheControlPortIsRefused) {
  EXPECT_THAT(read_from(connect_and_send(leader().address, bytes_of("GET /\n"))),
              testing::HasSubstr("does not speak weightcast's control protocol"));
}

TEST_F(BadInput, AnOversizedOrMalformedFrameEndsItsConnection) {
  testing::internal::CaptureStderr();
  for (const Bytes& frame : {encode(control::kMaxFrameBytes + 1), encode(bytes_of("x")),
                             encode(Bytes(9)), encode(bytes_of({"\0\0\0\0\xff", 5}))}) {
    const Socket socket = shake_hands(leader(), kSecret);
    std::ignore = socket.send(frame);
    EXPECT_LT(read_from(socket).size(), 1000);
  }
  EXPECT_THAT(testing::internal::GetCapturedStderr(),
              testing::HasSubstr("268435457 bytes, and the limit is 268435456"));
}

TEST_F(BadInput, GarbageOnTheTransportsPortIsRefused) {
  const Socket socket = connect_and_send(first_engine_->ranks[0].address, Bytes(48, std::byte{7}));
  trainers_->call(&Broadcaster::release);  // the port is read while ranks connect
  update(2);
  EXPECT_EQ(read_from(socket), "");
}

TEST_F(BadInput, RandomAndDamagedBytesDisturbNothingBeforeOrAfterTheProof) {
  const membership::RendezvousMessage application = membership::Application{
      build_id(), encode(membership::Member{.host = "stray", .seat = engine(5)})};
  const auto frame = [](std::uint32_t channel, const Bytes& message) {
    Bytes content = encode(channel);
    content.insert(content.end(), message.begin(), message.end());
    return encode(content);
  };
  Bytes valid = frame(0, encode(application));
  const membership::Message request = membership::JoinRequest{{.host = "stray", .seat = engine(5)}};
  std::ranges::copy(frame(1, commit::seal(request)), std::back_inserter(valid));

  std::mt19937 dice(1);  // NOLINT(cert-msc32-c,cert-msc51-cpp): the test must be repeatable
  const auto damage = [&](Bytes bytes) {
    for (auto left = dice() % 4; left > 0; --left) {
      bytes[dice() % bytes.size()] = static_cast<std::byte>(dice());
    }
    bytes.resize(dice() % 3 == 0 ? dice() % (2 * bytes.size()) : bytes.size());
    return bytes;
  };
  const LeaderRecord record = leader();
  testing::internal::CaptureStderr();  // each refusal may log a line
  for (int round = 0; round < 500; ++round) {
    connect_and_send(record.address,
                     damage(bytes_of(text(control::kGreeting, std::string(64, 'n')))));
    connect_and_send(first_engine_->ranks[0].address, damage(Bytes(48)));
    std::ignore = shake_hands(record, kSecret).send(damage(valid));
    if (round % 50 == 0) {
      trainers_->call(&Broadcaster::release);  // the transport's port is read while ranks connect
      EXPECT_EQ(update(2 + (round / 50)).engines, 1);
    }
  }
  testing::internal::GetCapturedStderr();
}

TEST_F(BadInput, HundredsOfSilentConnectionsHoldNothingUp) {
  control::raise_descriptor_limit();
  constexpr std::size_t kCount = 600;
  const Footprint before = Footprint::now();
  std::vector<Socket> silent;
  for (const control::Address& address : {leader().address, first_engine_->ranks[0].address}) {
    for (std::size_t i = 0; i < kCount; ++i) {
      silent.push_back(connect_and_send(address));
    }
  }
  trainers_->call(&Broadcaster::release);
  Engine late = arrive({.number = 1});
  EXPECT_THAT(update(2).joined, testing::ElementsAre(1));
  EXPECT_LT(Footprint::now().descriptors - before.descriptors,
            silent.size() + (2 * control::kMaxUnproven) + 30);
  late.leave();
  update(3);
}

TEST_F(BadInput, TheKeyIsRestoredAfterItIsDeletedOrOverwritten) {
  const std::uint64_t id = leader().id;
  store_->deleteKey(kKey);
  EXPECT_EQ(leader().id, id);
  for (const std::size_t length : {0, 8, 33, 100'000}) {
    store_->set(kKey, std::string(length, 'x'));
    EXPECT_EQ(leader().id, id);
  }
  store_->set(kKey, std::string("the next engine finds this"));
}

TEST_F(BadInput, RecordsOfEarlierTrainersThatArePutBackReplaceNobody) {
  std::vector<std::vector<std::uint8_t>> saved;
  for (Version version = 2; version < 5; ++version) {
    saved.push_back(store_->get(kKey));
    trainers_.reset();
    if (version == 4) {
      store_->set(kKey, saved.front());
    }
    trainers_.emplace(store_, 1, 1, options_);
    update(version);
  }
  const std::uint64_t id = leader().id;
  for (const auto& record : saved) {
    store_->set(kKey, record);
    EXPECT_TRUE(eventually([&] { return leader().id == id; }));
  }
  store_->set(kKey, saved.back());
}

TEST_F(BadInput, ARecordThatIsCopiedToAnotherNameLeadsNobodyToThisJob) {
  store_->set("other/notice/0", store_->get(kKey));
  StoreOptions options = within(500ms);
  options.name = "other";
  EXPECT_THROW(join(store_, engine(0), options), LostRankError);
}

TEST_F(BadInput, TheStoreHoldsOneKeyAndNotTheSecret) {
  EXPECT_THAT(store_->listKeys(), testing::ElementsAre(kKey));
  EXPECT_THAT(store_->get_to_str(kKey), testing::Not(testing::HasSubstr(kSecret)));
}

TEST(EarlierRelease, ItsKeyIsRefusedByAnEngineAndReplacedByATrainer) {
  const Store store = host_store().store;
  store->set(kKey, std::string(sizeof(std::uint64_t), '\7'));  // the id of its trainer rank 0
  EXPECT_THAT([&] { join(store, engine(0)); }, throws<PlanError>("earlier release", "install"));
  EXPECT_EQ(join(store, trainer(0, 1, 0))->size(), 1);
}

}  // namespace
}  // namespace weightcast::test
