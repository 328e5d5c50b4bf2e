// The contract in transport.hpp.
#include <array>
#include <set>
#include <thread>

#include "base/failure.hpp"
#include "base/throws.hpp"
#include "support/eventually.hpp"
#include "transport/wire.hpp"

namespace weightcast::transport {
namespace {

using namespace std::chrono_literals;

/// Many segments, and an odd tail.
constexpr std::size_t kLarge = (std::size_t{1} << 20U) + 13;

TEST_F(Wire, EmptyRoundsCompleteOnceEstablished) {
  connect();
  EXPECT_FALSE(connection_->established());
  connection_->post({});
  connection_->post({});
  EXPECT_EQ(poll(2), 2);
  EXPECT_TRUE(connection_->established());
  EXPECT_EQ(connection_->poll(), 0);
}

TEST_F(Wire, AChainRelaysBuffersThatAreStillArriving) {
  constexpr std::size_t kBuckets = 5;
  std::array<Buffer, kBuckets> buckets;
  for (std::size_t bucket = 0; bucket < kBuckets; ++bucket) {
    buckets[bucket] = rank_ == 0 ? filled(bucket, kLarge) : blank(kLarge);
  }
  connect();
  for (std::size_t step = 0; step <= kBuckets; ++step) {
    Round round;
    if (step > 0 && next_ != 0) {
      round.push_back(send(next_, buckets[step - 1]));
    }
    if (step < kBuckets && rank_ != 0) {
      round.push_back(receive(previous_, buckets[step]));
    }
    connection_->post(round);
  }
  if (rank_ == 0) {
    std::this_thread::sleep_for(20ms);
  }
  ASSERT_EQ(poll(kBuckets + 1), kBuckets + 1);
  for (std::size_t bucket = 0; bucket < kBuckets; ++bucket) {
    EXPECT_TRUE(holds(buckets[bucket], bucket)) << "bucket " << bucket;
  }
}

TEST_F(Wire, ARankThatAwaitsWorkWakesForEveryByte) {
  constexpr auto kPatience = 30s;
  connect();
  // The first is shorter than a receiver usually waits for, and the last fills a socket.
  for (const std::size_t bytes : {std::size_t{13}, kLarge, std::size_t{1}, 16 * kLarge}) {
    const Buffer arriving = blank(bytes);
    connection_->post({send(next_, filled(7, bytes)), receive(previous_, arriving)});
    while (connection_->poll() == 0) {
      const Clock::time_point limit = Clock::now() + kPatience;
      if (!connection_->await_work(kPatience)) {
        std::this_thread::yield();
      }
      ASSERT_LT(Clock::now(), limit) << "nothing woke this rank for " << bytes << " bytes";
    }
    EXPECT_TRUE(holds(arriving, 7)) << bytes;
  }
  const bool is_tcp = test::options().transport == Transport::torch &&
                      std::getenv("WEIGHTCAST_TEST_BACKEND") == nullptr;
  const Clock::time_point limit = Clock::now() + 20ms;
  EXPECT_EQ(connection_->await_work(20ms), is_tcp);
  EXPECT_TRUE(!is_tcp || Clock::now() >= limit) << "it did not sleep, though nothing can move";
}

TEST_F(Wire, APartOfAnArrivingBufferCanBeSentOn) {
  constexpr std::size_t kSkipped = 700'001;
  connect();
  const Buffer whole = blank(kLarge);
  const Buffer tail = blank(kLarge - kSkipped);
  connection_->post({send(next_, filled(7, kLarge)), receive(previous_, whole)});
  connection_->post({send(previous_, whole.from(kSkipped)), receive(next_, tail)});
  ASSERT_EQ(poll(2), 2);
  EXPECT_TRUE(std::ranges::equal(tail.read(),
                                 std::span<const std::byte>(noise(7, kLarge)).subspan(kSkipped)));
}

Transfer send_unchanging(int peer, const Buffer& buffer) {
  Transfer transfer = send(peer, buffer);
  transfer.stays_unchanged = true;
  return transfer;
}

// They are more than the sockets hold, so over TCP the peers contend for one pipe.
TEST_F(Wire, SendsThatNeedNoCopyKeepTheirOrderAmongOthers) {
  constexpr std::size_t kTurns = 6;
  const std::array sent{filled(rank_, kLarge), filled(size_ + rank_, kLarge)};
  std::vector<std::pair<Buffer, std::size_t>> received;
  connect();
  for (std::size_t turn = 0; turn < kTurns; ++turn) {
    Round round;
    for (const int peer : std::set{next_, previous_}) {
      const Buffer& buffer = sent.at(turn % 2);
      round.push_back(turn == 3 ? send(peer, buffer) : send_unchanging(peer, buffer));
      received.emplace_back(blank(kLarge), (turn % 2 * size_) + peer);
      round.push_back(receive(peer, received.back().first));
    }
    connection_->post(round);
  }
  ASSERT_EQ(poll(kTurns), kTurns);
  for (const auto& [buffer, seed] : received) {
    EXPECT_TRUE(holds(buffer, seed));
  }
}

TEST_F(Wire, EveryPairExchangesInOneRound) {
  connect();
  Round round;
  std::vector<Buffer> received(size_);
  for (int peer = 0; peer < size_; ++peer) {
    if (peer != rank_) {
      received[peer] = blank(kLarge);
      round.push_back(send(peer, filled((rank_ * size_) + peer, kLarge)));
      round.push_back(receive(peer, received[peer]));
    }
  }
  connection_->post(round);
  ASSERT_EQ(poll(1), 1);
  for (int peer = 0; peer < size_; ++peer) {
    EXPECT_TRUE(holds(received[peer], (peer * size_) + rank_)) << "from rank " << peer;
  }
}

TEST_F(Wire, ARoundHoldsBroadcastsFromEveryRoot) {
  connect();
  Round round;
  for (int root = 0; root < size_; ++root) {
    const std::size_t bytes = root == 0 ? kLarge : root;
    round.push_back(broadcast(root, root == rank_ ? filled(root, bytes) : blank(bytes)));
  }
  connection_->post(round);
  ASSERT_EQ(poll(1), 1);
  for (const Transfer& transfer : round) {
    EXPECT_TRUE(holds(transfer, transfer.peer)) << "root " << transfer.peer;
  }
}

/// Every rank draws the same rounds, and keeps its part of them.
class RandomRounds : public Wire {
 protected:
  struct Message {
    int holder;
    std::size_t seed;
    std::size_t bytes;
    Buffer buffer;  ///< on the holder
  };

  Round draw_round() {
    const std::size_t earlier = delivered_.size();
    Round round;
    for (auto left = random_() % 5; left > 0; --left) {
      const bool relayed = earlier > 0 && random_() % 2 == 0;
      delivered_.push_back(
          pass_on(relayed ? delivered_[random_() % earlier] : draw_message(), round));
    }
    return round;
  }

  Message draw_message() {
    const std::size_t longest = random_() % 4 == 0 ? 200'000 : 300;
    Message message{static_cast<int>(random_() % size_), random_(), 1 + (random_() % longest), {}};
    if (message.holder == rank_) {
      message.buffer = filled(message.seed, message.bytes);
    }
    return message;
  }

  Message pass_on(Message message, Round& round) {
    const int from = message.holder;
    const bool everyone = random_() % 5 == 0;
    const auto to = static_cast<int>((from + 1 + (random_() % (size_ - 1))) % size_);
    if (from == rank_) {
      round.push_back(everyone ? broadcast(from, message.buffer) : send(to, message.buffer));
    } else if (everyone || to == rank_) {
      message.buffer = blank(message.bytes);
      round.push_back((everyone ? broadcast : receive)(from, message.buffer));
    }
    message.holder = to;
    return message;
  }

  std::mt19937 random_{2};
  std::vector<Message> delivered_;
};

TEST_F(RandomRounds, DeliverEveryByteWhenPostedFarAhead) {
  connect();
  for (int batch = 0; batch < 4; ++batch) {
    delivered_.clear();
    std::size_t posted = 0;
    for (int step = 0; step < 25; ++step) {
      if (const Round round = draw_round(); !round.empty()) {
        connection_->post(round);
        ++posted;
      }
    }
    ASSERT_EQ(poll(posted), posted) << "batch " << batch;
    for (const Message& message : delivered_) {
      EXPECT_TRUE(message.holder != rank_ || holds(message.buffer, message.seed));
    }
  }
}

TEST_F(Wire, TheFirstSendOverALinkWaitsForItsReceive) {
  establish();
  const Buffer buffer = blank(1);
  if (rank_ == 0) {
    connection_->post({send(1, filled(3, 1))});
    EXPECT_EQ(poll(1, 50ms), 0);
  }
  test::barrier();
  if (rank_ == 1) {
    connection_->post({receive(0, buffer)});
  }
  if (rank_ <= 1) {
    ASSERT_EQ(poll(1), 1);
  }
  EXPECT_EQ(holds(buffer, 3), rank_ == 1);
}

TEST_F(Wire, EachCallMayComeFromAnotherThread) {
  connect();
  for (std::size_t seed = 0; seed < 3; ++seed) {
    std::thread([&] { expect_ring_works(seed); }).join();
  }
}

TEST_F(Wire, AnEmptyTransferNeedsNoPartner) {
  connect();
  connection_->post({send(next_, {}), broadcast(rank_, {})});
  EXPECT_EQ(poll(1), 1);
  expect_ring_works(0);
}

TEST_F(Wire, ARoundMayBeAsLargeAsTheLimitAndNoLarger) {
  connect();
  Round round;
  for (std::size_t i = 0; i < kMaxTransfersPerRound / 2; ++i) {
    round.push_back(send(next_, filled(i, 16)));
    round.push_back(receive(previous_, blank(16)));
  }
  connection_->post(round);
  ASSERT_EQ(poll(1), 1);
  for (std::size_t i = 0; i < round.size(); ++i) {
    EXPECT_TRUE(holds(round[i], i / 2));
  }
  round.push_back(round.front());
  EXPECT_THROW(connection_->post(round), Failure);
  test::barrier();
  abort();
}

TEST_F(Wire, AUniqueIdOfTheWrongKindIsRefused) {
  EXPECT_THROW((void)connector_->connect(Bytes(3)), Failure);
}

TEST_F(Wire, ANewConnectionWorksAfterAbortingOnASilentPeer) {
  establish();
  if (rank_ != 0) {
    connection_->post({receive(0, blank(1000)), send(0, filled(99, 1000))});
    connection_->post({send(0, filled(98, kLarge))});
    EXPECT_EQ(poll(1, 50ms), 0);
  }
  test::barrier();
  abort();
  connect();
  expect_ring_works(0);
}

TEST_F(Wire, ANewConnectionWorksAfterARankMissedTwoAttempts) {
  for (int attempt = 0; attempt < 2; ++attempt) {
    const Bytes missed = unique_id();
    if (rank_ != 1) {
      connection_ = connector_->connect(missed);
      connection_->post({receive(1, blank(1000))});
      EXPECT_EQ(poll(1, 30ms), 0);
    }
    test::barrier();
    if (rank_ != 1) {
      abort();
    }
  }
  connect();
  expect_ring_works(0);
}

/// Rank 1 is left out of a second connection.
class WithoutOneRank : public Wire {
 protected:
  static constexpr int kLeftOut = 1;

  WithoutOneRank() {
    for (int rank = 0; rank < size_; ++rank) {
      if (rank != kLeftOut) {
        members_.push_back(rank);
      }
    }
  }

  /// The rank that is left out keeps its connection, and does nothing with it.
  void regroup() {
    if (rank_ != kLeftOut) {
      abort();
      connector_ = connector_for(members_);
    }
    std::ignore = unique_id();  // one that goes unused
    const Bytes used = unique_id();
    if (rank_ != kLeftOut) {
      connection_ = connector_->connect(used);
    }
  }

  /// Each member broadcasts, and sends to every other.
  void expect_members_connected() {
    Round round;
    std::vector<std::size_t> seeds;
    for (const int peer : members_) {
      round.push_back(broadcast(peer, peer == rank_ ? filled(peer, kLarge) : blank(kLarge)));
      seeds.push_back(peer);
      if (peer != rank_) {
        round.push_back(send(peer, filled(size_ + rank_, 1000)));
        round.push_back(receive(peer, blank(1000)));
        seeds.push_back(size_ + rank_);
        seeds.push_back(size_ + peer);
      }
    }
    connection_->post(round);
    ASSERT_EQ(poll(1), 1);
    for (std::size_t i = 0; i < round.size(); ++i) {
      EXPECT_TRUE(holds(round[i], seeds[i])) << "transfer " << i;
    }
  }

  std::vector<int> members_;
};

TEST_F(WithoutOneRank, TheRestConnectUnderTheirOwnNumbers) {
  establish();
  regroup();
  if (rank_ != kLeftOut) {
    expect_members_connected();
  }
  test::barrier();
  abort();
}

TEST_F(WithoutOneRank, WhatWasSentOnTheOldConnectionNeverArrivesOnTheNew) {
  establish();
  if (rank_ != 0) {
    connection_->post({send(0, filled(97, 1000))});
    EXPECT_EQ(poll(1, 50ms), 0);
  }
  test::barrier();
  regroup();
  if (rank_ != kLeftOut) {
    expect_members_connected();
  } else {
    try {  // like a rank that thaws
      connection_->post({broadcast(kLeftOut, filled(96, kLarge))});
      EXPECT_EQ(poll(1, 50ms), 0);
    } catch (const Failure&) {
      EXPECT_NE(test::options().transport, Transport::mpi) << "the others close their sockets";
    }
  }
  test::barrier();
  abort();
}

// MPI's requests run on after an abort, so it must keep the buffers. NCCL's kernels stop, and the
// double fails the test if memory is freed before they have. TCP closes its sockets, and UCX
// cancels a receive that has not been matched.
TEST_F(Wire, AbandonedBuffersLiveWhileAPeerCanTouchThem) {
  establish();
  const Buffer buffer = rank_ == 1 ? filled(5, 1000) : blank(1000);
  const bool mpi = test::options().transport == Transport::mpi;
  std::weak_ptr<void> abandoned;
  if (rank_ == 0) {
    connection_->post({receive(1, buffer)});
    EXPECT_EQ(poll(1, 20ms), 0);
    abandoned = abort();
  }
  test::barrier();
  if (rank_ == 1 && mpi) {
    connection_->post({send(0, buffer)});
    EXPECT_EQ(poll(1), 1);
  }
  test::barrier();
  if (rank_ != 0) {
    abort();
  } else if (mpi) {
    ASSERT_FALSE(abandoned.expired());
    EXPECT_TRUE(holds(buffer, 5)) << "the late send lands in the abandoned buffer";
  } else {
    EXPECT_TRUE(test::eventually([&] { return abandoned.expired(); }));
  }
}

TEST_F(Wire, APeerThatClosesItsSocketsIsNamed) {
  connect();
  expect_ring_works(0);
  test::barrier();
  if (rank_ == 1 && test::options().transport == Transport::torch) {
    connection_->post({receive(0, blank(10))});
    EXPECT_THAT([&] { poll(1); }, test::throws<Failure>("receiving from rank 0", "closed"));
  }
  abort();
}

TEST_F(Wire, AbortingAnIdleConnectionReleasesItsBuffers) {
  connect();
  expect_ring_works(0);
  test::barrier();
  const std::weak_ptr<void> lent = abort();
  EXPECT_TRUE(test::eventually([&] { return lent.expired(); }));
}

}  // namespace
}  // namespace weightcast::transport
