// A store World's control channel. tests/transport has the contract of its transport.
#include <arpa/inet.h>
#include <sys/socket.h>

#include <numeric>

#include "rendezvous/proxy.hpp"
#include "rendezvous/ranks.hpp"

namespace weightcast::test {
namespace {

void expect_down(control::Channel& channel, int rank) {
  const control::Envelope envelope = next_message(channel);
  EXPECT_EQ(envelope.kind, control::Envelope::Kind::peer_down);
  EXPECT_EQ(envelope.from, rank);
}

class Channels : public testing::Test {
 protected:
  void form(const StoreOptions& options = patient()) {
    members_ = join_all(store_, {trainer(0, 1, 2), engine(0), engine(1)}, options);
  }

  Store store_ = host_store().store;
  std::vector<Joined> members_;
};

TEST_F(Channels, MessagesOfAnySizeArriveWholeAndInOrder) {
  form();
  const std::array channels = {members_[0]->open_channel(), members_[1]->open_channel(),
                               members_[2]->open_channel()};
  const auto message = [](int from, std::size_t size) {
    std::vector<std::uint32_t> words(size / 4);
    std::iota(words.begin(), words.end(), from);
    const auto bytes = std::as_bytes(std::span(words));
    return Bytes(bytes.begin(), bytes.end());
  };
  const std::vector<std::size_t> sizes = {8, 5'000'004, 4, 4088, 4092, 12};
  for (const std::size_t size : sizes) {
    for (const int from : {1, 2}) {
      channels.at(from)->send(std::array{0}, message(from, size));
    }
  }
  std::vector<std::size_t> heard(3);
  for (std::size_t count = 0; count < 2 * sizes.size(); ++count) {
    const control::Envelope envelope = next_message(*channels[0]);
    EXPECT_TRUE(envelope.bytes == message(envelope.from, sizes.at(heard.at(envelope.from)++)));
  }
}

TEST_F(Channels, EachHearsOnlyItsOwnMessagesAndThenThatThePeerHasClosed) {
  form();
  members_[1]->open_channel()->send(std::array{0}, encode(1));
  members_[1]->open_channel()->send(std::array{0}, encode(2));
  const auto first = members_[0]->open_channel();
  EXPECT_EQ(next_message(*members_[0]->open_channel()).bytes, encode(2));
  EXPECT_EQ(next_message(*first).bytes, encode(1));
  expect_down(*first, 1);
  EXPECT_FALSE(first->receive());
}

TEST_F(Channels, TheLastMessageOfRankZeroOutlivesItsWorldAndItsStore) {
  HostedStore hosted = host_store();
  std::future<Joined> joining = start(connect_store("127.0.0.1", hosted.port), engine(0));
  Joined leader = join(std::exchange(hosted.store, {}), trainer(0, 1, 1));
  const Joined follower = joining.get();
  const auto channel = follower->open_channel();

  const Bytes words(8'000'000, std::byte{1});
  testing::internal::CaptureStderr();
  std::exchange(leader, {})->open_channel()->send(std::array{1}, words);
  EXPECT_TRUE(next_message(*channel).bytes == words);
  expect_down(*channel, 0);
  channel->send(std::array{0}, words);
  EXPECT_EQ(testing::internal::GetCapturedStderr(), "");
}

// Otherwise each of the trainer's calls would wait for a frozen engine that it has long dropped.
TEST_F(Channels, NobodyGoesOnWaitingForAPeerThatHasStoppedReading) {
  std::future<Joined> leading = start(store_, trainer(0, 1, 1));
  Proxy proxy(store_);
  const Joined frozen = join(proxy.store, engine(0));
  const Joined leader = leading.get();
  const auto channel = leader->open_channel();
  proxy.cut(true);
  channel->send(std::array{1}, Bytes(std::size_t{64} << 20U));
  EXPECT_TRUE(eventually([&] { return channel->flushed(); }));
}

TEST_F(Channels, NothingListensExceptOnTheAddressesGiven) {
  StoreOptions options = patient();
  options.address = "127.0.0.2";
  form(options);

  std::map<std::string, int> listeners;
  for (const auto& entry : std::filesystem::directory_iterator("/proc/self/fd")) {
    const int descriptor = std::stoi(entry.path().filename());
    int listens = 0;
    socklen_t length = sizeof listens;
    if (getsockopt(descriptor, SOL_SOCKET, SO_ACCEPTCONN, &listens, &length) == 0 && listens != 0) {
      sockaddr_in address{};
      length = sizeof address;
      getsockname(descriptor, reinterpret_cast<sockaddr*>(&address), &length);
      ++listeners[address.sin_family == AF_INET ? inet_ntoa(address.sin_addr) : "other"];
    }
  }
  // These are the store, and then each rank's transport and rank 0's control port.
  EXPECT_EQ(listeners, (std::map<std::string, int>{{"127.0.0.1", 1}, {"127.0.0.2", 4}}));
}

}  // namespace
}  // namespace weightcast::test
