// What a store World does once it has formed. tests/transport has the transport's contract.
#include <arpa/inet.h>
#include <sys/socket.h>

#include <numeric>
#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <torch/csrc/distributed/c10d/HashStore.hpp>

#include "base/failure.hpp"
#include "base/text.hpp"
#include "control/post_office.hpp"
#include "transport/torch.hpp"
#include "world/freezer.hpp"
#include "world/ranks.hpp"

namespace weightcast::world {
namespace {

using transport::Connection;
using Kind = transport::Transfer::Kind;

class Traffic : public testing::Test {
 protected:
  void form(const StoreOptions& options = patient()) {
    members_ = join_all(store_, {trainer(0, 1, 2), engine(0), engine(1)}, options);
  }

  std::vector<std::unique_ptr<control::Channel>> open_channels() {
    std::vector<std::unique_ptr<control::Channel>> channels;
    channels.reserve(members_.size());
    for (const Member& member : members_) {
      channels.push_back(member->open_channel());
    }
    return channels;
  }

  /// Connects the first `ranks`.
  std::vector<std::unique_ptr<Connection>> connect(std::size_t ranks = 3) {
    while (connectors_.size() < members_.size()) {
      connectors_.push_back(members_[connectors_.size()]->host_connector({0, 1, 2}));
    }
    const Bytes unique_id = connectors_.front()->make_unique_id();
    std::vector<std::unique_ptr<Connection>> connections;
    while (connections.size() < ranks) {
      connections.push_back(connectors_[connections.size()]->connect(unique_id));
    }
    return connections;
  }

  static bool completes(Connection& connection) {
    return eventually([&] { return connection.poll() == 1; });
  }

  static void expect_broadcast_works(const std::vector<std::unique_ptr<Connection>>& connections) {
    std::vector<Bytes> buffers = {Bytes(1000, std::byte{7}), Bytes(1000), Bytes(1000)};
    for (std::size_t rank = 0; rank < buffers.size(); ++rank) {
      connections[rank]->post({{Kind::broadcast, 0, buffers[rank]}});
    }
    for (const auto& connection : connections) {
      ASSERT_TRUE(completes(*connection));
    }
    EXPECT_THAT(buffers, testing::Each(Bytes(1000, std::byte{7})));
  }

  Store store_ = host_store().store;
  std::vector<Member> members_;
  std::vector<std::unique_ptr<transport::Connector>> connectors_;
};

TEST_F(Traffic, MessagesOfAnySizeArriveWholeAndInOrder) {
  form();
  const auto channels = open_channels();
  const auto message = [](int from, std::size_t size) {
    std::vector<std::uint32_t> words(size / 4);
    std::iota(words.begin(), words.end(), from);
    const auto bytes = std::as_bytes(std::span(words));
    return Bytes(bytes.begin(), bytes.end());
  };
  const std::vector<std::size_t> sizes = {8, 20'000'004, 0, std::size_t{4} << 20U, 12};
  for (const std::size_t size : sizes) {
    for (int from = 0; from < 3; ++from) {
      channels[from]->send(0, message(from, size));
    }
  }
  std::vector<std::size_t> heard(3);
  for (std::size_t count = 0; count < 3 * sizes.size(); ++count) {
    const control::Envelope envelope = next_message(*channels[0]);
    EXPECT_TRUE(envelope.bytes == message(envelope.from, sizes.at(heard.at(envelope.from)++)));
  }
}

TEST_F(Traffic, AChannelHearsOnlyItsOwnMessagesEvenThoseThatCameEarly) {
  form();
  members_[1]->open_channel()->send(0, encode(1));
  members_[1]->open_channel()->send(0, encode(2));
  const auto first = members_[0]->open_channel();
  EXPECT_EQ(next_message(*members_[0]->open_channel()).bytes, encode(2));
  EXPECT_EQ(next_message(*first).bytes, encode(1));
  EXPECT_FALSE(first->receive());
}

TEST_F(Traffic, MailFromOutsideTheWorldIsRefused) {
  control::PostOffice stranger(control::Clients(store_), "weightcast");
  std::future<Member> joining = start(store_, trainer(0, 1, 1));
  ASSERT_TRUE(eventually([&] { return stranger.read_notice().owner.has_value(); }));
  const control::MemberId leader = stranger.read_notice().owner.value_or(0);
  stranger.send(leader, 0, encode(255));
  stranger.send(leader, 1, encode(1));
  store_->queuePush(text("weightcast/mail/", std::hex, leader), {1, 2, 3});
  stranger.send(stranger.id(), 1, {});
  ASSERT_TRUE(eventually([&] { return stranger.receive(1).has_value(); }));

  members_ = {start(store_, engine(0)).get(), joining.get()};
  const auto channels = open_channels();
  channels[0]->send(0, encode(2));
  EXPECT_EQ(next_message(*channels[1]).bytes, encode(2));
}

TEST_F(Traffic, AGoodbyeIsOneObituaryAfterTheLastMessage) {
  form();
  const auto channel = members_[0]->open_channel();
  std::exchange(members_[2], {})->open_channel()->send(0, encode(7));
  EXPECT_EQ(next_message(*channel).bytes, encode(7));
  const control::Envelope obituary = next_message(*channel);
  EXPECT_TRUE(obituary.is_peer_down);
  EXPECT_EQ(obituary.from, 2);
  EXPECT_FALSE(channel->receive());
}

TEST_F(Traffic, AGoodbyeWhoseRingComesLateLeavesNoBellBehind) {
  const Freezer slow(store_, 200ms);
  control::Mailboxes leader(control::Clients(store_), "post", 1);
  std::future<void> goodbye = std::async(std::launch::async, [&] {
    control::Mailboxes(control::Clients(slow.store()), "post", 2).say_goodbye(1);
  });
  ASSERT_TRUE(eventually([&] { return store_->queueLen("post/mail/1") > 0; }));
  leader.ring(1);  // as for other mail
  EXPECT_EQ(leader.collect().size(), 1);
  leader.clear(1);
  goodbye.get();
  EXPECT_THAT(store_->listKeys(), testing::IsEmpty());
}

TEST_F(Traffic, TheLeaderDoesNotWaitForARankThatIsWrittenOff) {
  Freezer freezer(store_);
  std::future<Member> joining = start(freezer.store(), engine(0));
  Member leader = start(store_, trainer(0, 1, 1)).get();
  members_ = {joining.get()};
  freezer.freeze();
  leader->open_channel()->write_off(1);
  const Clock::time_point before = Clock::now();
  leader.reset();
  EXPECT_LT(Clock::now() - before, 2s);  // which is how long it would linger
}

TEST_F(Traffic, SomeRanksConnectWithoutTheRestAndKeepTheirNumbers) {
  form();
  const auto leader = members_[0]->host_connector({0, 2});
  const Bytes unique_id = leader->make_unique_id();
  const auto first = leader->connect(unique_id);
  auto last = members_[2]->host_connector({0, 2})->connect(unique_id);
  auto buffers = std::make_shared<std::vector<Bytes>>(std::vector{encode(7), encode(0)});
  first->post({{Kind::send, 2, (*buffers)[0]}});
  last->post({{Kind::receive, 0, (*buffers)[1]}});
  ASSERT_TRUE(completes(*first) && completes(*last));
  EXPECT_EQ((*buffers)[1], encode(7));

  last.reset();
  first->post({{Kind::receive, 2, (*buffers)[0]}});
  EXPECT_THAT([&] { completes(*first); }, throws<Failure>("receiving from rank 2"));
  first->abort(buffers);
}

TEST_F(Traffic, APeerThatFailsInTheRendezvousStrandsNoThread) {
  const auto before = resources();
  std::atomic<int> arrivals = 0;
  StoreOptions options = patient();
  options.backend = [&](const Store& store, int rank, int size, Seconds timeout) {
    ++arrivals;
    if (rank == 0) {
      throw std::runtime_error("it never gives its address");
    }
    return transport::gloo_factory("127.0.0.1")(store, rank, size, timeout);
  };
  form(options);
  for (const auto& connection : connect()) {
    ASSERT_TRUE(eventually([&] { return arrivals == 3; }));
    connection->abort(nullptr);
  }
  connectors_.clear();
  members_.clear();
  EXPECT_TRUE(eventually([&] { return resources() == before; }));
}

TEST_F(Traffic, AStoreInThisProcessWillDo) {
  store_ = c10::make_intrusive<c10d::HashStore>();
  form();
  const auto channels = open_channels();
  for (int step = 0; step < 100; ++step) {
    channels[step % 3]->send((step + 1) % 3, encode(step));
    ASSERT_EQ(next_message(*channels[(step + 1) % 3]).bytes, encode(step));
  }
  expect_broadcast_works(connect());
}

TEST_F(Traffic, TheLeadersLastWordsOutliveItsStore) {
  const std::uint16_t port = [&] {
    const HostedStore hosted = host_store();
    store_ = hosted.store;
    return hosted.port;
  }();
  std::future<Member> joining = start(connect_store("127.0.0.1", port), engine(0));
  Member leader = store_backend(store_, trainer(0, 1, 1), patient(), "host");
  store_.reset();
  const auto channel = joining.get()->open_channel();

  const Bytes words(30'000'000, std::byte{1});
  testing::internal::CaptureStderr();
  std::exchange(leader, {})->open_channel()->send(1, words);
  EXPECT_TRUE(next_message(*channel).bytes == words);
  channel->send(0, words);
  EXPECT_THAT([&] { std::ignore = channel->receive(); }, throws<Failure>("rank 0 has left"));
  EXPECT_EQ(testing::internal::GetCapturedStderr(), "");
}

TEST_F(Traffic, ReconnectingLeavesNoThreadDescriptorOrKeyBehind) {
  form();
  const auto channels = open_channels();
  const auto cycle = [&](int step) {
    channels[0]->send(1, encode(step));
    EXPECT_EQ(next_message(*channels[1]).bytes, encode(step));
    auto connections = connect();
    expect_broadcast_works(connections);
    connections[step % 3].reset();  // one rank releases its own, and the others abort theirs later
    for (const auto& connection : connections) {
      if (connection) {
        connection->abort(nullptr);
      }
    }
  };
  cycle(0);
  const auto before = resources();
  for (int step = 1; step < 30; ++step) {
    cycle(step);
  }
  EXPECT_TRUE(eventually([&] {
    const auto [threads, descriptors] = resources();
    return threads <= before.first && descriptors <= before.second;
  }));
  EXPECT_TRUE(eventually([&] { return store_->getNumKeys() == 0; }));
}

TEST_F(Traffic, AbortsAndClosedWorldsFreeEverything) {
  const auto before = resources();
  form();
  for (const auto& connection : connect(2)) {  // the third never comes
    connection->abort(nullptr);
  }

  auto connections = connect();
  expect_broadcast_works(connections);
  auto buffers = std::make_shared<std::vector<Bytes>>(3, Bytes(64 << 20));
  const std::weak_ptr<void> lent = buffers;
  connections[0]->post({{Kind::send, 1, (*buffers)[0]}, {Kind::send, 2, (*buffers)[0]}});
  connections[1]->post({{Kind::receive, 0, (*buffers)[1]}, {Kind::receive, 2, (*buffers)[2]}});
  std::this_thread::sleep_for(5ms);  // for some bytes to be under way
  for (const auto& connection : std::exchange(connections, {})) {
    connection->abort(buffers);
  }
  buffers.reset();
  connectors_.clear();
  members_.clear();
  EXPECT_TRUE(eventually([&] { return lent.expired() && resources() == before; }));
}

TEST_F(Traffic, APeerThatHasGoneIsNamed) {
  form();
  auto connections = connect();
  expect_broadcast_works(connections);
  connections[2].reset();
  auto buffer = std::make_shared<Bytes>(10);
  connections[0]->post({{Kind::receive, 2, *buffer}});
  EXPECT_THAT([&] { completes(*connections[0]); }, throws<Failure>("receiving from rank 2"));
  connections[0]->abort(buffer);
}

TEST_F(Traffic, WhatAFactoryThrowsIsAFailure) {
  StoreOptions options = patient();
  options.backend = [](const auto&...) -> decltype(options.backend)::result_type {
    throw std::runtime_error("no such device");
  };
  form(options);
  const auto connections = connect();
  for (const auto& connection : connections) {
    EXPECT_THAT([&] { completes(*connection); }, throws<Failure>("connect", "no such device"));
  }
  for (const auto& connection : connections) {
    connection->abort(nullptr);
  }
}

TEST_F(Traffic, NothingListensExceptOnTheAddressesGiven) {
  StoreOptions options = patient();
  options.address = "127.0.0.2";
  form(options);
  const auto connections = connect();
  expect_broadcast_works(connections);

  std::vector<std::string> addresses;
  for (const auto& entry : std::filesystem::directory_iterator("/proc/self/fd")) {
    const int descriptor = std::stoi(entry.path().filename());
    int listens = 0;
    socklen_t length = sizeof listens;
    if (getsockopt(descriptor, SOL_SOCKET, SO_ACCEPTCONN, &listens, &length) == 0 && listens != 0) {
      sockaddr_in address{};
      length = sizeof address;
      getsockname(descriptor, reinterpret_cast<sockaddr*>(&address), &length);
      addresses.emplace_back(address.sin_family == AF_INET ? inet_ntoa(address.sin_addr) : "other");
    }
  }
  EXPECT_THAT(addresses,
              testing::UnorderedElementsAre("127.0.0.1", "127.0.0.2", "127.0.0.2", "127.0.0.2"));
}

}  // namespace
}  // namespace weightcast::world
